// Prints what the C library answers where its versions of a function differ. argv[1] is a program with no "#!" line.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

int main(int count, char** arguments) {
  if (count != 2) return 2;
  char* const command[] = {arguments[1], NULL};
  char* const variables[] = {NULL};
  pid_t child;
  printf("realpath %s\n", realpath("/.", NULL));
  printf("posix_spawn %d\n", posix_spawn(&child, command[0], NULL, NULL, command, variables));
  printf("posix_spawnp %d\n", posix_spawnp(&child, command[0], NULL, NULL, command, variables));

  // Some programs prefer the function that they find at run time, which before glibc 2.33 can only be the observer's.
  int (*found_stat)(const char*, struct stat*) = dlsym(RTLD_DEFAULT, "stat");
  struct stat status;
  const int result = (found_stat ? found_stat : stat)(arguments[1], &status);
  printf("stat %d %ld\n", result, (long)status.st_size);
  return 0;
}
