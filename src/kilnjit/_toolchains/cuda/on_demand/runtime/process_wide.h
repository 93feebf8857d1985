// Gives all the binaries in a process one object, even if Python has loaded each of them privately.
//
// g++'s own way to do that is a *unique* symbol. But a library that defines one can never be unloaded, so a program that
// reloads a rebuilt library would run the old code. The object lives in a named mapping instead.
#pragma once

#include <link.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>

// Increase this number, and the one in the mappings' names, when a shared type changes.
namespace kilnjit::on_demand_1 {

inline void* find_mapping(const std::string& name) {
  FILE* const maps = std::fopen("/proc/self/maps", "re");
  if (!maps) return nullptr;
  void* start = nullptr;
  char* line = nullptr;
  size_t capacity = 0;
  while (!start && getline(&line, &capacity, maps) > 0) {
    if (std::strstr(line, name.c_str())) std::sscanf(line, "%p", &start);
  }
  std::free(line);
  std::fclose(maps);
  return start;
}

// The mapping is private, so a forked process gets its own copy. Return null if the system refuses.
inline void* create_mapping(const std::string& name, size_t size) {
  const int close_on_exec = 1;  // An older C library has neither MFD_CLOEXEC nor memfd_create.
  const int file = syscall(SYS_memfd_create, name.c_str(), close_on_exec);
  if (file < 0) return nullptr;
  void* start = MAP_FAILED;
  if (ftruncate(file, size) == 0) start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
  close(file);
  return start == MAP_FAILED ? nullptr : start;
}

// Store the process's T in `*result`. Without a mapping, this binary gets its own, and cannot use others' kernels.
template <class T>
int find_or_create(dl_phdr_info*, size_t, void* result) {
  // A string's size tells apart the C++ libraries, whose containers cannot be shared.
  const std::string name = "kilnjit-1-" + std::to_string(sizeof(std::string)) + "-" + T::name;
  void* object = find_mapping(name);
  if (!object) {
    void* const memory = create_mapping(name, sizeof(T));
    object = memory ? new (memory) T : new T;
  }
  *static_cast<void**>(result) = object;
  return 1;  // Stop the iteration.
}

// The object is never destroyed, since a thread may launch while the process exits.
template <class T>
T& process_wide() {
  static T* const object = [] {
    void* result = nullptr;
    dl_iterate_phdr(find_or_create<T>, &result);  // Used only for its lock, which all binaries share.
    return static_cast<T*>(result);
  }();
  return *object;
}

}  // namespace kilnjit::on_demand_1
