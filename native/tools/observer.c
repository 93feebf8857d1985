// The observer is preloaded into compilers with LD_PRELOAD. It logs each path that they open or look for, and each
// program that they start. kilnjit/_toolchains/observation.py reads the log, whose path is in KILNJIT_OBSERVER_LOG.
//
// A record consists of a letter from `enum Event`, the process id, a space, an absolute path and a NUL. For a program
// that is looked up on PATH, the record has the bare name instead of an absolute path.
//
// In the worker process that runs NVRTC, the observer also fixes up the text of headers: see clean_text().
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/fcntl.h>
#include <linux/fs.h>
#include <linux/memfd.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/syscall.h>

// Declared by hand, since libc's headers also declare the functions overridden below, with types that vary by version.
long syscall(long number, ...);
int snprintf(char* out, size_t size, const char* format, ...);
char* getenv(const char* name);
int fileno(void* stream);
void* malloc(size_t size);
void free(void* block);
void abort(void);

enum Event {
  kRead = 'r',        // Opened for reading.
  kWritten = 'w',     // Created, written, renamed or deleted.
  kFound = 'f',       // Looked for, and found.
  kMissing = 'm',     // Looked for, and not found.
  kListed = 'l',      // The names in this folder were read.
  kStarted = 's',     // This program has started, and has loaded the observer.
  kExec = 'x',        // This process is about to exec another program.
  kExecFailed = 'n',  // This process's exec has failed.
  kSpawned = 'p',     // The process with this id has been spawned to run another program.
};

// Returns the function that would have been called without the observer, or null if the C library has none.
//
// Before glibc 2.36, dlsym(RTLD_NEXT) returns the oldest version of a versioned symbol, so callers pass the current
// `version` for such symbols. Newer CPU architectures have only one version, with another name, so fall back to dlsym.
static void* find_next(const char* name, const char* version) {
  void* function = version ? dlvsym(RTLD_NEXT, name, version) : NULL;
  return function ? function : dlsym(RTLD_NEXT, name);
}

#define NEXT_OF_VERSION(name, version)                         \
  ({                                                           \
    static void* next_##name;                                  \
    if (!next_##name) next_##name = find_next(#name, version); \
    (__typeof__(&name))next_##name;                            \
  })
#define NEXT(name) NEXT_OF_VERSION(name, NULL)

// The path is copied at the first use, because the program may change its environment later.
static const char* log_path(void) {
  static char path[PATH_MAX];
  if (!path[0]) {
    const char* value = getenv("KILNJIT_OBSERVER_LOG");
    if (value) snprintf(path, sizeof path, "%s", value);
  }
  return path;
}

// Writes to `out` the path of the descriptor `folder`, which may be AT_FDCWD. Returns the length, negative on failure.
static long base_folder(int folder, char* out) {
  if (folder == AT_FDCWD) return syscall(SYS_getcwd, out, PATH_MAX) - 1;
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
  return syscall(SYS_readlinkat, AT_FDCWD, link, out, PATH_MAX);
}

// The log is reopened for each record, because some programs close descriptors that they did not open.
static int append(const char* record, long size) {
  const long log = syscall(SYS_openat, AT_FDCWD, log_path(), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (log < 0) return 0;
  const long written = syscall(SYS_write, log, record, size);
  syscall(SYS_close, log);
  return written == size;
}

static void record_for(long process, enum Event event, int folder, const char* path) {
  if (!path || !path[0] || !log_path()[0] || strlen(path) >= PATH_MAX) return;
  const int saved_errno = errno;
  char record[2 * PATH_MAX + 32];
  long size = snprintf(record, sizeof record, "%c%ld ", event, process);
  long base_size = 0;
  const int is_sought_on_path = (event == kExec || event == kSpawned) && !strchr(path, '/');
  if (path[0] != '/' && !is_sought_on_path) {
    base_size = base_folder(folder, record + size);
    if (base_size > 0) size += base_size;
    record[size++] = '/';
  }
  strcpy(record + size, path);
  size += (long)strlen(path) + 1;
  // If this record is lost, the log is incomplete and cannot be trusted, so delete the log.
  if (base_size < 0 || !append(record, size)) syscall(SYS_unlinkat, AT_FDCWD, log_path(), 0);
  errno = saved_errno;
}

static void record(enum Event event, int folder, const char* path) {
  record_for(syscall(SYS_getpid), event, folder, path);
}

// Call this right after the real function, before anything else can change errno.
static void record_outcome(int failed, enum Event event, int folder, const char* path) {
  const int is_missing = failed && (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG || errno == ELOOP);
  if (failed && event == kWritten) return;
  record(is_missing ? kMissing : event, folder, path);
}

static void record_open(int failed, int flags, int folder, const char* path) {
  const int may_read_old_content = (flags & O_ACCMODE) != O_WRONLY && !(flags & (O_TRUNC | O_EXCL));
  if (flags & O_PATH) {
    record_outcome(failed, kFound, folder, path);
    return;
  }
  if (may_read_old_content) record_outcome(failed, kRead, folder, path);
  if (!failed && (flags & O_ACCMODE) != O_RDONLY) record(kWritten, folder, path);
}

static int flags_of(const char* mode) {
  int flags = mode[0] == 'r' ? O_RDONLY : O_WRONLY;
  if (strchr(mode, '+')) flags = O_RDWR;
  if (mode[0] == 'w') flags |= O_TRUNC;
  return flags;
}

// Replaces each CR that is not followed by LF with an LF. Returns whether there were any.
static int replace_lone_crs(char* text, const char* end) {
  int has_any = 0;
  for (char* cr = text; (cr = memchr(cr, '\r', (size_t)(end - cr))); ++cr) {
    if (cr + 1 < end && cr[1] == '\n') continue;
    *cr = '\n';
    has_any = 1;
  }
  return has_any;
}

// NVRTC 12.8 to 13.0 reject a byte order mark. They also ignore a lone CR as a line end, so a comment swallows the
// lines after it. If the newly opened header `file` has either problem, redirect the descriptor to a cleaned copy.
static void clean_text(int file) {
  const long size = syscall(SYS_lseek, file, 0L, SEEK_END);
  syscall(SYS_lseek, file, 0L, SEEK_SET);
  char* text = size > 0 ? malloc((size_t)size) : NULL;
  if (text && syscall(SYS_pread64, file, text, size, 0L) == size) {
    const long mark_size = size >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    if (replace_lone_crs(text, text + size) || mark_size) {
      const long copy = syscall(SYS_memfd_create, "header", MFD_CLOEXEC);
      const long written = syscall(SYS_pwrite64, copy, text + mark_size, size - mark_size, 0L);
      // On failure, abort. A crash gets reported, whereas the uncleaned header might silently compile to wrong code.
      if (written != size - mark_size || syscall(SYS_dup3, copy, file, 0) < 0) abort();
      syscall(SYS_close, copy);
    }
  }
  free(text);
}

// NVRTC opens headers with the mode "r", and binary files with "rb".
static int wants_clean_text(const char* mode) { return strcmp(mode, "r") == 0 && getenv("KILNJIT_CLEAN_TEXT"); }

__attribute__((constructor)) static void record_start(void) {
  record(kStarted, AT_FDCWD, (const char*)getauxval(AT_EXECFN));
}

// The functions below open files. Each macro takes the function's name, its parameter list, and finally the arguments
// to forward to the real function. The `folder` parameter is the descriptor against which a relative path is resolved.

// open() has a third argument only if it may create a file.
#define CREATION_MODE(flags)                                                              \
  ({                                                                                      \
    va_list rest;                                                                         \
    va_start(rest, flags);                                                                \
    const unsigned mode = (flags & (O_CREAT | __O_TMPFILE)) ? va_arg(rest, unsigned) : 0; \
    va_end(rest);                                                                         \
    mode;                                                                                 \
  })

#define OPEN(name, parameters, folder, ...)       \
  int name parameters {                           \
    const int result = NEXT(name)(__VA_ARGS__);   \
    record_open(result < 0, flags, folder, path); \
    return result;                                \
  }

OPEN(open, (const char* path, int flags, ...), AT_FDCWD, path, flags, CREATION_MODE(flags))
OPEN(open64, (const char* path, int flags, ...), AT_FDCWD, path, flags, CREATION_MODE(flags))
OPEN(openat, (int folder, const char* path, int flags, ...), folder, folder, path, flags, CREATION_MODE(flags))
OPEN(openat64, (int folder, const char* path, int flags, ...), folder, folder, path, flags, CREATION_MODE(flags))
OPEN(__open_2, (const char* path, int flags), AT_FDCWD, path, flags)
OPEN(__open64_2, (const char* path, int flags), AT_FDCWD, path, flags)
OPEN(__openat_2, (int folder, const char* path, int flags), folder, folder, path, flags)
OPEN(__openat64_2, (int folder, const char* path, int flags), folder, folder, path, flags)

#define OPEN_STREAM(name, parameters, ...)                            \
  void* name parameters {                                             \
    void* result = NEXT(name)(__VA_ARGS__);                           \
    record_open(!result, flags_of(mode), AT_FDCWD, path);             \
    if (result && wants_clean_text(mode)) clean_text(fileno(result)); \
    return result;                                                    \
  }

OPEN_STREAM(fopen, (const char* path, const char* mode), path, mode)
OPEN_STREAM(fopen64, (const char* path, const char* mode), path, mode)
OPEN_STREAM(freopen, (const char* path, const char* mode, void* stream), path, mode, stream)
OPEN_STREAM(freopen64, (const char* path, const char* mode, void* stream), path, mode, stream)

void* opendir(const char* path) {
  void* result = NEXT(opendir)(path);
  record_outcome(!result, kListed, AT_FDCWD, path);
  return result;
}

// The functions below look for files, or change them without opening them.

#define WATCH(name, event, parameters, folder, ...)  \
  int name parameters {                              \
    const int result = NEXT(name)(__VA_ARGS__);      \
    record_outcome(result < 0, event, folder, path); \
    return result;                                   \
  }

WATCH(access, kFound, (const char* path, int mode), AT_FDCWD, path, mode)
WATCH(eaccess, kFound, (const char* path, int mode), AT_FDCWD, path, mode)
WATCH(euidaccess, kFound, (const char* path, int mode), AT_FDCWD, path, mode)
WATCH(faccessat, kFound, (int folder, const char* path, int mode, int flags), folder, folder, path, mode, flags)
WATCH(mkdir, kWritten, (const char* path, unsigned mode), AT_FDCWD, path, mode)
WATCH(unlink, kWritten, (const char* path), AT_FDCWD, path)
WATCH(remove, kWritten, (const char* path), AT_FDCWD, path)
WATCH(unlinkat, kWritten, (int folder, const char* path, int flags), folder, folder, path, flags)
WATCH(rename, kWritten, (const char* from, const char* path), AT_FDCWD, from, path)
WATCH(renameat, kWritten, (int from_folder, const char* from, int folder, const char* path), folder, from_folder, from,
      folder, path)

// No glibc version lets dlsym find all the stat functions: 2.33 added `stat` and hid `__xstat`. So make the system call
// directly. On the 64-bit machines that kilnjit supports, the kernel's `struct stat` matches the C library's.
static int stat_by_kernel(int folder, const char* path, void* status, int flags) {
  const int result = (int)syscall(SYS_newfstatat, folder, path, status, flags);
  record_outcome(result < 0, kFound, folder, path);
  return result;
}

#define STAT(name, parameters, folder, flags) \
  int name parameters { return stat_by_kernel(folder, path, status, flags); }

STAT(stat, (const char* path, void* status), AT_FDCWD, 0)
STAT(stat64, (const char* path, void* status), AT_FDCWD, 0)
STAT(lstat, (const char* path, void* status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
STAT(lstat64, (const char* path, void* status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
STAT(fstatat, (int folder, const char* path, void* status, int flags), folder, flags)
STAT(fstatat64, (int folder, const char* path, void* status, int flags), folder, flags)

// Programs that were built for glibc before 2.33, such as NVIDIA's, call these.
#define UNUSED __attribute__((unused))
STAT(__xstat, (UNUSED int version, const char* path, void* status), AT_FDCWD, 0)
STAT(__xstat64, (UNUSED int version, const char* path, void* status), AT_FDCWD, 0)
STAT(__lxstat, (UNUSED int version, const char* path, void* status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
STAT(__lxstat64, (UNUSED int version, const char* path, void* status), AT_FDCWD, AT_SYMLINK_NOFOLLOW)
STAT(__fxstatat, (UNUSED int version, int folder, const char* path, void* status, int flags), folder, flags)
STAT(__fxstatat64, (UNUSED int version, int folder, const char* path, void* status, int flags), folder, flags)

// Before 2.28, glibc has no statx to forward to. Rust programs still call this wrapper, but they cope with ENOSYS.
int statx(int folder, const char* path, int flags, unsigned mask, void* status) {
  __typeof__(&statx) next = NEXT(statx);
  if (!next) {
    errno = ENOSYS;
    return -1;
  }
  const int result = next(folder, path, flags, mask, status);
  record_outcome(result < 0, kFound, folder, path);
  return result;
}

// Ask for a specific version, because glibc's oldest realpath rejects a null buffer.
char* realpath(const char* path, char* resolved) {
  char* result = NEXT_OF_VERSION(realpath, "GLIBC_2.3")(path, resolved);
  record_outcome(!result, kFound, AT_FDCWD, path);
  return result;
}

// The functions below start programs. If a new program never logs kStarted, it is statically linked or was run without
// the observer, so its file accesses are missing from the log.

#define EXEC(name, parameters, ...)             \
  int name parameters {                         \
    record(kExec, AT_FDCWD, path);              \
    const int result = NEXT(name)(__VA_ARGS__); \
    record(kExecFailed, AT_FDCWD, path);        \
    return result;                              \
  }

EXEC(execv, (const char* path, char* const* arguments), path, arguments)
EXEC(execvp, (const char* path, char* const* arguments), path, arguments)
EXEC(execve, (const char* path, char* const* arguments, char* const* variables), path, arguments, variables)
EXEC(execvpe, (const char* path, char* const* arguments, char* const* variables), path, arguments, variables)

// Ask for a specific version: glibc's oldest posix_spawn passes an unrunnable file to a shell instead of failing.
#define SPAWN(name)                                                                                                 \
  int name(int* process, const char* path, const void* actions, const void* attributes, char* const* arguments,     \
           char* const* variables) {                                                                                \
    int child;                                                                                                      \
    const int error = NEXT_OF_VERSION(name, "GLIBC_2.15")(&child, path, actions, attributes, arguments, variables); \
    if (error) return error;                                                                                        \
    record_for(child, kSpawned, AT_FDCWD, path);                                                                    \
    if (process) *process = child;                                                                                  \
    return 0;                                                                                                       \
  }

SPAWN(posix_spawn)
SPAWN(posix_spawnp)
