#include "harness.h"

__global__ void strict(int* out) {
  extern __shared__ __align__(1024) char aligned_memory[];
  aligned_memory[out[0]] = 1;
  __syncthreads();
  PUT(out, aligned_memory[0]);
}

// In the ordinary build, `dynamic_memory` has the alignment that `strict` asks for.
__global__ void mixed(int* out) {
  __shared__ volatile char static_memory[3];
  extern __shared__ char dynamic_memory[];
  static_memory[out[0]] = 2;
  dynamic_memory[out[0]] = 1;
  __syncthreads();
  PUT(out, dynamic_memory[out[1]] + static_memory[0]);
}

CASE(mixed) { mixed<<<1, 1, 16>>>(new_output()); }
