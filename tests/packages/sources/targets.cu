// The kernels and the variable that the cases in calls.cpp use.
#include "harness.h"

__device__ int stored = 5;

template <int N>
__global__ void put(int* out) {
  PUT(out, N);
}

void* kernel() { return reinterpret_cast<void*>(put<1>); }

void* earlier_kernel() { return reinterpret_cast<void*>(put<2>); }

const void* variable() { return &stored; }

#ifdef WITH_CALLS
#include "calls.cpp"
#endif
