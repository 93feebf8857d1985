// This function is never called. It lists the calls that most torch extensions make. The non-template functions that
// these calls reach are compiled once, into an object that extensions link with. Each extension compiles the rest.
#include "common.h"

inline void kilnjit_common_calls(torch::Tensor x, const torch::Tensor& y, at::IntArrayRef sizes, at::Scalar number) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous() && x.defined() && x.requires_grad(), "text");
  TORCH_CHECK(x.device().is_cuda() && x.device().is_cpu() && x.device() == y.device(), x.device(), x.get_device());
  TORCH_CHECK(x.dtype() == torch::kFloat32 && x.dtype() != y.dtype(), x.dtype(), toString(x.scalar_type()));
  TORCH_CHECK(x.type().is_cuda() && x.options().dtype() == y.options().dtype(), x.type().scalarType());
  TORCH_CHECK(x.dim() + x.ndimension() + x.numel() + x.size(0) + x.stride(0) + x.element_size(), x.sizes(),
              x.strides());
  TORCH_INTERNAL_ASSERT(x.data_ptr() && x.const_data_ptr() && x.mutable_data_ptr() && x.data_ptr<float>());
  const auto options = torch::TensorOptions().dtype(torch::kFloat32).device(torch::kCUDA).requires_grad(false);
  const c10::OptionalDeviceGuard guard(device_of(x));
  x = torch::empty(sizes, options) + torch::zeros(sizes, options) - torch::ones(sizes) * torch::full(sizes, number);
  x = torch::empty_like(y) / torch::zeros_like(y) + torch::ones_like(y) + at::empty(sizes) + at::zeros(sizes);
  x = at::empty_like(y) + at::zeros_like(y) + torch::autograd::make_variable(y);
  x = x.contiguous().clone().view(sizes).reshape(sizes).transpose(0, 1).permute(sizes).unsqueeze(0).to(options);
  x = x.sum().mean().fill_(number.toFloat()).copy_(y).zero_().detach().cpu().cuda();
}
