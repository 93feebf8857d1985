#include "harness.h"

template <int N>
__global__ void picky(int* out) {
#ifdef __CUDA_ARCH__
  static_assert(N != 2, "two is not allowed");
#endif
  PUT(out, N);
}

// This takes long enough to compile that a test can catch the compiler at work.
__global__ void laborious(int* out, float x) {
#pragma unroll
  for (int step = 0; step < 60; ++step) x = sinf(x);
  PUT(out, static_cast<int>(x) + 5);
}

CASE(allowed) {
  int* out = new_output();
  picky<1><<<1, 1>>>(out);
  expect(out, 1);
}

CASE(refused) { picky<2><<<1, 1>>>(new_output()); }

CASE(laborious) {
  int* out = new_output();
  laborious<<<1, 1>>>(out, 0);
  expect(out, 5);
}
