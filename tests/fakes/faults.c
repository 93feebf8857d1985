/* Preloaded into a process, this makes its filesystem misbehave as network mounts do. FAULT names how. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int is(const char* fault, const char* path, const char* part) {
  const char* chosen = getenv("FAULT");
  if (!chosen || strcmp(chosen, fault) || !strstr(path, part)) return 0;
  fputs("[fault]", stderr); /* So that a test can tell that it happened. */
  return 1;
}

static int fail(int error) { return errno = error, -1; }

int fcntl64(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if (command == F_SETLK && is("no-locks", "", "")) return fail(ENOLCK);
  if (command == F_SETLK && is("idle-locks", "", "")) return 0;
  return REAL(fcntl64)(descriptor, command, argument);
}

int open64(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return is("stale", path, "/entries/") ? fail(ESTALE) : REAL(open64)(path, flags, mode);
}

/* Another machine has published, and this one cannot see its files yet. */
int rename(const char* from, const char* to) { return is("unseen", to, "/entries/") ? fail(ENOTEMPTY) : REAL(rename)(from, to); }

int unlink(const char* path) { return is("busy", path, "/cache/") || is("busy", path, "kilnjit-build") ? fail(EBUSY) : REAL(unlink)(path); }
int rmdir(const char* path) { return is("busy", path, "/cache/") || is("busy", path, "kilnjit-build") ? fail(EBUSY) : REAL(rmdir)(path); }
int fsync(int descriptor) { return is("quota", "", "") ? fail(EDQUOT) : REAL(fsync)(descriptor); }
