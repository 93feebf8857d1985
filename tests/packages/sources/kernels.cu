// Each of these kernels can be compiled alone.
#include <pthread.h>

#include <cassert>

#include "harness.h"

__global__ void plain(int* out) { PUT(out, 7); }

__global__ void unused(int* out) { PUT(out, 8); }

template <class T, int N>
__global__ void scaled(int* out, T x) {
  PUT(out, static_cast<int>(x * N));
}

static __global__ void file_local(int* out) { PUT(out, 9); }

namespace {
__global__ void anonymous(int* out) { PUT(out, 10); }
}  // namespace

extern "C" __global__ void unmangled(int* out) { PUT(out, 11); }

template <class Function>
__global__ void apply(int* out, Function function) {
  PUT(out, function(3));
}

__global__ void looks_up(int* out, int index) {
  constexpr int squares[] = {0, 1, 4, 9, 16, 25};
  PUT(out, squares[index]);
}

__global__ void prints(int* out, int x) {
  printf("the kernel says %d\n", x);
  PUT(out, x);
}

__global__ void asserts(int* out, int x) {
  assert(x > 0);
  PUT(out, x);
}

__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }

__global__ void __launch_bounds__(64) sums(int* out, int n) {
  __shared__ int parts[32];
  parts[threadIdx.x] = fibonacci(n) + static_cast<int>(cosf(n - 6.0f) + 0.5f);
  __syncthreads();
  int total = 0;
  for (int part : parts) total += part;
  if (threadIdx.x == 0) PUT(out, total);
}

#define LAUNCH(name, expected, ...) \
  CASE(name) {                      \
    int* out = new_output();        \
    __VA_ARGS__;                    \
    expect(out, expected);          \
  }

LAUNCH(plain, 7, plain<<<1, 1>>>(out))
LAUNCH(scaled_int, 6, scaled<int, 2><<<1, 1>>>(out, 3))
LAUNCH(scaled_float, 10, scaled<float, 4><<<1, 1>>>(out, 2.5f))
LAUNCH(file_local, 9, file_local<<<1, 1>>>(out))
LAUNCH(anonymous, 10, anonymous<<<1, 1>>>(out))
LAUNCH(unmangled, 11, unmangled<<<1, 1>>>(out))
LAUNCH(looks_up, 16, looks_up<<<1, 1>>>(out, 4))
LAUNCH(prints, 12, prints<<<1, 1>>>(out, 12))
LAUNCH(asserts, 13, asserts<<<1, 1>>>(out, 13))
LAUNCH(sums, 32 * 9, sums<<<1, 32>>>(out, 6))

CASE(lambdas) {
  int* out = new_output();
  const int offset = 20;
  apply<<<1, 1>>>(out, [=] __device__(int x) { return x + offset; });
  expect(out, 23);
  apply<<<1, 1>>>(out, [=] __host__ __device__(int x) { return x * offset; });
  expect(out, 60);
}

CASE(captured) {
  int* out = new_output();
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  plain<<<1, 1, 0, stream>>>(out);
  CHECK(cudaStreamEndCapture(stream, &graph));
  expect(out, 0);
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  CHECK(cudaGraphLaunch(executable, stream));
  expect(out, 7);
}

// Two threads use each of two kernels, while the calling thread waits.
CASE(threads) {
  pthread_t threads[4];
  for (long index = 0; index < 4; ++index) {
    const auto body = [](void* is_odd) {
      return reinterpret_cast<void*>(static_cast<long>(is_odd ? run_plain() : run_scaled_int()));
    };
    pthread_create(&threads[index], nullptr, body, reinterpret_cast<void*>(index % 2));
  }
  for (pthread_t thread : threads) {
    void* status = nullptr;
    pthread_join(thread, &status);
    fail_if(status, "a thread", 1);
  }
}
