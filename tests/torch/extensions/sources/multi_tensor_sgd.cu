#include <torch/all.h>
#include <ATen/cuda/CUDAEvent.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <vector>

namespace optimizer {
namespace {

constexpr int kMaxTensors = 8;

struct Batch {
  float* params[kMaxTensors];
  const float* grads[kMaxTensors];
  int sizes[kMaxTensors];
};

template <bool kDecay>
__global__ void sgd_kernel(Batch batch, float rate, float decay) {
  float* param = batch.params[blockIdx.x];
  const float* grad = batch.grads[blockIdx.x];
  for (int i = threadIdx.x; i < batch.sizes[blockIdx.x]; i += blockDim.x) {
    float step = grad[i];
    if constexpr (kDecay) step += decay * param[i];
    param[i] -= rate * step;
  }
}

}  // namespace
}  // namespace optimizer

// The step runs on a side stream, which events order against the current one.
void sgd_step(std::vector<torch::Tensor> params, const std::vector<torch::Tensor>& grads, double rate, double decay) {
  using namespace optimizer;
  TORCH_CHECK(params.size() == grads.size(), "got ", params.size(), " parameters and ", grads.size(), " gradients");
  TORCH_CHECK(!params.empty() && params.size() <= kMaxTensors, "between 1 and 8 tensors are needed");
  Batch batch{};
  const int count = params.size();
  for (const auto i : c10::irange(count)) {
    batch.params[i] = params[i].data_ptr<float>();
    batch.grads[i] = grads[i].data_ptr<float>();
    batch.sizes[i] = params[i].numel();
  }

  c10::cuda::CUDAGuard device_guard(params[0].device());
  auto current = c10::cuda::getCurrentCUDAStream();
  auto side = c10::cuda::getStreamFromPool();
  at::cuda::CUDAEvent ready, done;
  ready.record(current);
  ready.block(side);
  {
    c10::cuda::CUDAStreamGuard stream_guard(side);
    auto kernel = decay != 0 ? sgd_kernel<true> : sgd_kernel<false>;
    kernel<<<count, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(batch, rate, decay);
  }
  done.record(side);
  done.block(current);
}
