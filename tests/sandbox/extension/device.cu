// Right and wrong functions for the tests of checks and captures on a GPU.
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include <cassert>
#include <cstdio>

using torch::Tensor;

static float* floats(const Tensor& tensor) { return tensor.data_ptr<float>(); }
static int blocks_for(int count) { return (count + 255) / 256; }
static cudaStream_t current() { return c10::cuda::getCurrentCUDAStream(); }

__constant__ int width = 99;

template <int kFactor>
__global__ void scale_kernel(const float* x, float* y, int count, int last) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = kFactor * x[min(i, last)];
}

__global__ void shift_kernel(const float* x, float* y, int count, int shift) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i + shift];
}

__global__ void copy4_kernel(const float* x, float* y, int count, bool has_tail) {
  const int i = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  if (has_tail && i + 4 > count) {
    for (int j = i; j < count; ++j) y[j] = x[j];
  } else if (i < count) {
    *reinterpret_cast<float4*>(y + i) = *reinterpret_cast<const float4*>(x + i);
  }
}

__global__ void assert_kernel(int rows) {
  printf("rows is %d\n", rows);
  assert(rows % 4 == 0);
}

__global__ void spin_kernel(const volatile float* x) {
  while (*x > 0) continue;
}

__global__ void width_kernel(float* y) {
  if (threadIdx.x < width) y[threadIdx.x] = 1;
}

// The first kernel fills a temporary, and the second reads it.
Tensor two_steps(Tensor x, int extra_written, int shift, bool uses_malloc) {
  const int n = x.numel();
  auto y = torch::empty_like(x);
  auto middle = torch::empty_like(x);
  float* scratch = floats(middle);
  if (uses_malloc) cudaMalloc(&scratch, n * sizeof(float));
  scale_kernel<2><<<blocks_for(n + 1), 256, 0, current()>>>(floats(x), scratch, n + extra_written, n - 1);
  shift_kernel<<<blocks_for(n), 256, 0, current()>>>(scratch, floats(y), n, shift);
  if (uses_malloc) cudaFree(scratch);
  return y;
}

Tensor twice(Tensor x, int extra, int threads) {
  const int n = x.numel();
  auto y = torch::empty(x.sizes(), x.options().device(torch::kCUDA));
  scale_kernel<2><<<blocks_for(n + 1), threads>>>(floats(x), floats(y), n + extra, n - 1);
  return y;
}

Tensor copy4(Tensor x, bool has_tail) {
  auto y = torch::empty_like(x);
  copy4_kernel<<<blocks_for(x.numel()), 256>>>(floats(x), floats(y), x.numel(), has_tail);
  return y;
}

static void make_wait(cudaStream_t waiting, cudaStream_t working) {
  cudaEvent_t event;
  cudaEventCreate(&event);
  cudaEventRecord(event, working);
  cudaStreamWaitEvent(waiting, event);
  cudaEventDestroy(event);
}

Tensor on_a_side_stream(Tensor x, std::string way, bool waits) {
  const int n = x.numel();
  auto y = torch::empty_like(x);
  const cudaStream_t callers = current();
  const auto pooled = c10::cuda::getStreamFromPool();
  cudaStream_t side = pooled;
  if (way == "created") cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  make_wait(side, callers);
  if (way == "torch") {
    const c10::cuda::CUDAStreamGuard guard(pooled);
    torch::mul_out(y, x, 2);
  } else {
    scale_kernel<2><<<blocks_for(n), 256, 0, side>>>(floats(x), floats(y), n, n - 1);
  }
  if (waits) make_wait(callers, side);
  if (way == "created") cudaStreamDestroy(side);
  return y;
}

Tensor through_a_graph(Tensor x) {
  const int n = x.numel();
  auto y = torch::empty_like(x);
  cudaStream_t side;
  cudaGraph_t graph;
  cudaGraphExec_t ready;
  cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
  cudaStreamBeginCapture(side, cudaStreamCaptureModeGlobal);
  scale_kernel<2><<<blocks_for(n), 256, 0, side>>>(floats(x), floats(y), n, n - 1);
  cudaStreamEndCapture(side, &graph);
  cudaGraphInstantiate(&ready, graph);
  cudaGraphLaunch(ready, current());
  return y;
}

Tensor dangling(Tensor x) {
  const float* gone = floats(x + 1);
  auto y = torch::empty_like(x);
  shift_kernel<<<blocks_for(x.numel()), 256>>>(gone, floats(y), x.numel(), 0);
  return y;
}

float peek_on_the_host(Tensor x, int index) { return floats(x)[index]; }

void check_rows(int rows) { assert_kernel<<<1, 1>>>(rows); }

void spin(Tensor x) { spin_kernel<<<1, 1>>>(floats(x)); }

void set_width(int value) { cudaMemcpyToSymbol(width, &value, sizeof value); }

void fill_width(Tensor y) { width_kernel<<<1, 128>>>(floats(y)); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("two_steps", &two_steps);
  m.def("twice", &twice);
  m.def("copy4", &copy4);
  m.def("on_a_side_stream", &on_a_side_stream);
  m.def("through_a_graph", &through_a_graph);
  m.def("dangling", &dangling);
  m.def("peek_on_the_host", &peek_on_the_host);
  m.def("check_rows", &check_rows);
  m.def("spin", &spin);
  m.def("set_width", &set_width);
  m.def("fill_width", &fill_width);
}
