#include "harness.h"

#ifndef OFFSET
#define OFFSET 0
#endif

template <int N>
__global__ void fill(int* out) {
  PUT(out, N);
}

template <int N>
void launch() {
  int* out = new_output();
  fill<N><<<1, 1>>>(out);
  expect(out, N);
}

CASE(one) { launch<1>(); }

CASE(two) { launch<OFFSET + 2>(); }

extern "C" const void* address_of_fill() { return reinterpret_cast<const void*>(fill<1>); }

CASE(every_device) {
  int count = 0;
  CHECK(cudaGetDeviceCount(&count));
  for (int device = 0; device < count; ++device) {
    CHECK(cudaSetDevice(device));
    case_one();
  }
}
