#include "harness.h"

template <class T>
__device__ T value;

__global__ void read_value(int* out) { PUT(out, value<int>); }

CASE(variable_template) {
  int* out = new_output();
#ifndef __CUDA_ARCH__
  const int given = 9;
  CHECK(cudaMemcpyToSymbol(value<int>, &given, sizeof given));
#endif
  read_value<<<1, 1>>>(out);
  expect(out, 9);
}
