#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

namespace corpus {

#define GATE_CASES(...)                                \
  AT_DISPATCH_CASE(at::ScalarType::Float, __VA_ARGS__) \
  AT_DISPATCH_CASE(at::ScalarType::Half, __VA_ARGS__)  \
  AT_DISPATCH_CASE(at::ScalarType::BFloat16, __VA_ARGS__)
#define DISPATCH_GATE(TYPE, NAME, ...) AT_DISPATCH_SWITCH(TYPE, NAME, GATE_CASES(__VA_ARGS__))

template <typename scalar_t>
__global__ void gate_kernel(const scalar_t* x, scalar_t* out, int width, float gain) {
  using math_t = at::opmath_type<scalar_t>;
  const scalar_t* row = x + blockIdx.x * 2 * width;
  for (int i = threadIdx.x; i < width; i += blockDim.x) {
    const math_t value = row[i];
    const math_t opening = row[width + i];
    out[blockIdx.x * width + i] = static_cast<scalar_t>(gain * value / (1.0f + expf(-opening)));
  }
}

at::Tensor gate_meta(const at::Tensor& x, double gain) {
  TORCH_CHECK(x.dim() == 2 && x.size(1) % 2 == 0, "x needs an even number of columns");
  return at::empty({x.size(0), x.size(1) / 2}, x.options());
}

at::Tensor gate_cuda(const at::Tensor& x, double gain) {
  at::Tensor out = gate_meta(x, gain);
  at::Tensor dense = x.contiguous();
  const int rows = out.size(0);
  const int width = out.size(1);
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  DISPATCH_GATE(x.scalar_type(), "gate", [&] {
    gate_kernel<scalar_t><<<rows, 128, 0, stream>>>(dense.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), width, gain);
  });
  return out;
}

TORCH_LIBRARY(corpus_gate, m) {
  m.def("gate(Tensor x, float gain=1.0) -> Tensor");
}

TORCH_LIBRARY_IMPL(corpus_gate, CUDA, m) {
  m.impl("gate", &gate_cuda);
}

TORCH_LIBRARY_IMPL(corpus_gate, Meta, m) {
  m.impl("gate", TORCH_FN(gate_meta));
}

}  // namespace corpus
