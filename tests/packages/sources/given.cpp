// Launches a kernel of another library, which it does not link.
#include "harness.h"

extern "C" int launch_given(const void* kernel) {
  int* out = new_output();
  void* arguments[] = {&out};
  return cudaLaunchKernel(kernel, 1, 1, arguments, 0, nullptr);
}
