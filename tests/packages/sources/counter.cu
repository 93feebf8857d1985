// Each use of `next` gives another number, so a kernel's code depends on the kernels before it.
#include "harness.h"

template <int N>
struct Flag {
  friend auto is_taken(Flag<N>);
};

template <int N>
struct Take {
  friend auto is_taken(Flag<N>) {}
  static constexpr int value = N;
};

template <class User, int N = 0>
__device__ constexpr int next() {
  if constexpr (requires(User) { is_taken(Flag<N + 0 * sizeof(User)>{}); }) {
    return next<User, N + 1>();
  } else {
    return Take<N>::value;
  }
}

template <class User>
__global__ void count(int* out) {
  PUT(out, next<User>());
}

CASE(counter) {
  int* out = new_output();
  count<char><<<1, 1>>>(out);
  count<short><<<1, 1>>>(out);
}
