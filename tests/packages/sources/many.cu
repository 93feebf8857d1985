// There are enough kernels here to split the file in two.
#include <utility>

#include "harness.h"

#ifdef SHARES_VARIABLE
__device__ int base = 0;
#else
constexpr int base = 0;
#endif

template <int N>
__global__ void times(int* out, int x) {
  PUT(out, base + x * N);
}

template <int... N>
void launch_all(std::integer_sequence<int, N...>) {
  int* out = new_output();
  ((times<N><<<1, 1>>>(out, 3), expect(out, 3 * N)), ...);
}

CASE(all) { launch_all(std::make_integer_sequence<int, 50>()); }
