#include "harness.h"

struct __align__(1024) Tile {
  char bytes[1024];
};

template <class T>
__global__ void other(int* out) {
#if defined(BY_ATTRIBUTE) || defined(STATIC_IN_ASSEMBLY)
  extern __shared__ __align__(1024) char memory[];
#elif defined(BY_TYPE)
  extern __shared__ Tile memory[];
#elif defined(BY_TEMPLATE)
  extern __shared__ T memory[];
#else
  extern __shared__ __align__(16) unsigned char memory[];
#endif
  char* bytes = reinterpret_cast<char*>(memory);
  bytes[out[0]] = 1;
  __syncthreads();
  PUT(out, bytes[0]);
}

template __global__ void other<Tile>(int*);

// In the ordinary build, `dynamic_memory` has the alignment that `other` asks for.
__global__ void mixed(int* out) {
#ifdef STATIC_IN_ASSEMBLY
  volatile char* static_memory;
  asm("{ .shared.b8 bytes[3]; cvta.shared.u64 %0, bytes; }" : "=l"(static_memory));
#else
  __shared__ volatile char static_memory[3];
#endif
  extern __shared__ char dynamic_memory[];
  static_memory[out[0]] = 2;
  dynamic_memory[out[0]] = 1;
  __syncthreads();
  PUT(out, dynamic_memory[out[1]] + static_memory[0]);
}

CASE(mixed) { mixed<<<1, 1, 16>>>(new_output()); }
