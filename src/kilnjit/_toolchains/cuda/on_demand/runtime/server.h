// Asks kilnjit for a kernel's code. kilnjit runs in another process, the *server*: see _kernel_server.py.
//
// Calling the program's own Python would need the GIL. That deadlocks if the GIL's holder waits for the launching
// thread.
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "process_wide.h"

// This is null in a program that is not Python.
extern "C" __attribute__((weak, visibility("default"))) wchar_t* Py_GetProgramFullPath();

namespace kilnjit::on_demand_1 {

struct Reply {
  std::string symbols;  // The kernels and variables in `code`, one per line.
  std::string code;     // A fatbin.
};

// An open socket to a server.
struct Server {
  int socket;
  ino_t inode;          // The program may close the socket, and open a file of its own under the same number.
  size_t surroundings;  // What `surroundings()` returned when the server started.
};

struct IdleServers {
  static constexpr const char* name = "idle-servers";
  std::mutex mutex;
  std::vector<Server> servers;
};

inline IdleServers& idle_servers() { return process_wide<IdleServers>(); }

// Return a hash of what a server inherits. After a change, such as to KILNJIT_BUNDLE, a new server is needed.
inline size_t surroundings() {
  char folder[PATH_MAX];
  std::string text = std::to_string(getpid()) + (getcwd(folder, sizeof folder) ? folder : "");
  for (char** variable = environ; variable && *variable; ++variable) text.append(1, '\0').append(*variable);
  return std::hash<std::string>()(text);
}

inline ino_t inode_of(int socket) {
  struct stat status;
  return fstat(socket, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// Return a descriptor that is not one of the standard streams. If the program has closed one, it may still write to it.
inline int above_standard_streams(int descriptor) {
  if (descriptor > STDERR_FILENO) return descriptor;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(descriptor);
  return copy;
}

inline bool send_bytes(int socket, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = send(socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) done += count;
  }
  return true;
}

inline bool receive_bytes(int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(socket, static_cast<char*>(data) + done, size - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

// A message is a list of fields. Each field is its size in eight bytes, followed by its data.
inline bool send_field(int socket, std::string_view field) {
  const uint64_t size = field.size();
  return send_bytes(socket, &size, sizeof size) && send_bytes(socket, field.data(), size);
}

inline bool receive_field(int socket, std::string& field) {
  uint64_t size = 0;
  if (!receive_bytes(socket, &size, sizeof size)) return false;
  field.resize(size);
  return receive_bytes(socket, field.data(), size);
}

// Send a request, and return true once the server has confirmed it. Otherwise close the socket.
inline bool hand_over(int socket, const std::vector<std::string_view>& request) {
  bool is_sent = true;
  for (const std::string_view field : request) is_sent = is_sent && send_field(socket, field);
  std::string confirmation;
  if (is_sent && receive_field(socket, confirmation)) return true;
  close(socket);
  return false;
}

// Return the interpreters in which to look for kilnjit: this program's own, and then the one on PATH.
inline std::vector<std::string> interpreters() {
  std::vector<std::string> found;
  const wchar_t* wide = Py_GetProgramFullPath ? Py_GetProgramFullPath() : nullptr;
  char path[PATH_MAX];
  if (wide && std::wcstombs(path, wide, sizeof path) < sizeof path) {
    const std::string program = path;
    const bool is_python = program.find("python", program.rfind('/') + 1) != std::string::npos;
    if (is_python) found.push_back(program);  // A program that embeds Python may give its own path.
  }
  found.push_back("python3");
  return found;
}

// Start a server, and return its socket. If the server cannot start, the first use of the socket fails.
inline int start_server(const std::string& python) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return -1;
  for (int& end : ends) end = above_standard_streams(end);
  const char* const code =
      "import sys\n"
      "sys.path[:] = filter(None, sys.path)\n"  // Do not import from the working folder.
      "try: from kilnjit._kernel_server import serve\n"
      "except ImportError: sys.exit(1)\n"
      "serve()";
  const char* const command[] = {python.c_str(), "-c", code, nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error = posix_spawnp(&child, command[0], &actions, &attributes, const_cast<char**>(command), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  // The child forks and exits at once, so that the server is not among this program's children.
  while (error == 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  return ends[0];
}

inline bool take_idle_server(Server& server) {
  IdleServers& idle = idle_servers();
  const std::lock_guard lock(idle.mutex);
  if (idle.servers.empty()) return false;
  server = idle.servers.back();
  idle.servers.pop_back();
  return true;
}

// Return a server that has accepted the request. An idle server may have exited, so any of them can fail.
inline Server server_for(const std::vector<std::string_view>& request, const std::string& library) {
  const size_t now = surroundings();
  for (Server server; take_idle_server(server);) {
    if (inode_of(server.socket) != server.inode) continue;
    if (server.surroundings != now) {
      close(server.socket);
    } else if (hand_over(server.socket, request)) {
      return server;
    }
  }
  std::string tried;
  for (const std::string& python : interpreters()) {
    const int socket = start_server(python);
    if (socket >= 0 && hand_over(socket, request)) return {socket, inode_of(socket), now};
    tried += (tried.empty() ? "" : " or ") + python;
  }
  throw std::runtime_error("the kernels of " + library + " are compiled at their first use, by kilnjit. But kilnjit " +
                           "cannot be imported by " + tried +
                           ". Install kilnjit, or build the package again without it.");
}

// Return the code for a kernel or a variable, or throw the error that kilnjit reports.
inline Reply ask(const std::string& library, std::string_view symbol, std::string_view devices, std::string_view text) {
  const Server server = server_for({library, symbol, devices, text}, library);
  std::string error;
  Reply reply;
  const int socket = server.socket;
  if (!(receive_field(socket, error) && receive_field(socket, reply.symbols) && receive_field(socket, reply.code))) {
    close(socket);
    throw std::runtime_error("kilnjit was killed while it compiled " + std::string(symbol) + " for " + library + ".");
  }
  IdleServers& idle = idle_servers();
  {
    const std::lock_guard lock(idle.mutex);
    idle.servers.push_back(server);
  }
  if (!error.empty()) throw std::runtime_error(error);
  return reply;
}

}  // namespace kilnjit::on_demand_1
