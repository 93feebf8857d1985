// kilnjit-launcher FOLDER PROGRAM [ARGUMENT ...] runs a program in a folder, for kilnjit/_system/processes.py.
//
// The launcher is the leader of the program's process group. Its descriptor 3 is a pipe to the Python process.
// - It writes the program's exit status to the pipe, because Python cannot get the status itself if SIGCHLD is ignored.
// - It kills the group when the pipe closes, so that no compiler outlives a Python process that was killed.
// - If KILNJIT_FIXED_ADDRESSES is set, it turns off address randomisation for the program.
//
// nvcc accepts only a single word as its host compiler, so a longer command needs a wrapper. A script would fail on a
// noexec mount. So the launcher acts as the wrapper when run through a link with another name: see run_stored_command.
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kPipe = 3, kCannotRun = 127 };
static const unsigned long kQueryPersonality = 0xffffffff;

// The delay between Python's exit and killing the program. An idle NVRTC worker uses the time to delete its files.
static const struct timespec kGrace = {.tv_nsec = 300000000};

// The message written to the pipe. Python reads only the first message.
struct Report {
  int status;  // The exit status, or minus the number of the signal that ended the program.
  int error;   // The errno, if the program could not be started.
};

static void send_report(int status, int error) {
  const struct Report report = {status, error};
  if (write(kPipe, &report, sizeof report) < 0) _exit(kCannotRun);
}

// A compiler must not keep the Python process's pipes and files open.
static void close_inherited_descriptors(void) {
  DIR* folder = opendir("/proc/self/fd");
  if (!folder) return;
  for (const struct dirent* entry = readdir(folder); entry; entry = readdir(folder)) {
    const int descriptor = atoi(entry->d_name);
    if (descriptor > kPipe && descriptor != dirfd(folder)) close(descriptor);
  }
  closedir(folder);
}

static void wake_up(int signal_number) { (void)signal_number; }

static int supervise(const char* folder, char** command) {
  close_inherited_descriptors();
  fcntl(kPipe, F_SETFD, FD_CLOEXEC);
  // SIGCHLD is blocked except inside ppoll, so that it cannot arrive between waitpid and ppoll.
  sigset_t only_child, none;
  sigemptyset(&none);
  sigemptyset(&only_child);
  sigaddset(&only_child, SIGCHLD);
  sigprocmask(SIG_SETMASK, &only_child, NULL);
  signal(SIGCHLD, wake_up);

  const pid_t child = fork();
  if (child == 0) {
    sigprocmask(SIG_SETMASK, &none, NULL);
    // A container may refuse this, and the program then runs with random addresses as usual.
    if (getenv("KILNJIT_FIXED_ADDRESSES")) personality(personality(kQueryPersonality) | ADDR_NO_RANDOMIZE);
    if (chdir(folder) == 0) execvp(command[0], command);
  }
  if (child <= 0) {  // Either the fork has failed, or this is the child and its chdir or exec has failed.
    send_report(kCannotRun, errno);
    _exit(kCannotRun);
  }

  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    struct pollfd python = {.fd = kPipe};  // Even with no `events`, ppoll reports a pipe whose reader has closed it.
    if (ppoll(&python, 1, NULL, &none) > 0) {
      sigtimedwait(&only_child, NULL, &kGrace);
      kill(0, SIGKILL);
    }
  }
  send_report(WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status), 0);
  return 0;
}

// Runs the command stored in the file `argv[0] + ".command"`, with the arguments appended. Each word there ends in NUL.
static int run_stored_command(int count, char** arguments) {
  char* path = NULL;
  FILE* file = NULL;
  if (asprintf(&path, "%s.command", arguments[0]) >= 0) file = fopen(path, "re");
  char** command = NULL;
  size_t length = 0;
  while (file) {
    command = realloc(command, (length + (size_t)count) * sizeof *command);
    if (!command) break;
    size_t capacity = 0;
    command[length] = NULL;
    const int is_end_of_file = getdelim(&command[length], &capacity, '\0', file) < 0;
    if (is_end_of_file) {
      // This also copies the null pointer that ends `arguments`.
      memcpy(command + length, arguments + 1, (size_t)count * sizeof *command);
      execvp(command[0], command);
      break;
    }
    ++length;
  }
  perror(arguments[0]);
  return kCannotRun;
}

int main(int count, char** arguments) {
  if (strcmp(basename(arguments[0]), "kilnjit-launcher") != 0) return run_stored_command(count, arguments);
  if (count < 3) return kCannotRun;
  const char* folder = arguments[1];
  char** command = arguments + 2;
  return supervise(folder, command);
}
