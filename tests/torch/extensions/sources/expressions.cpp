#include <torch/torch.h>

#include <ATen/Parallel.h>

#include <sstream>

using namespace torch::indexing;
namespace F = torch::nn::functional;

std::vector<torch::Tensor> arithmetic(torch::Tensor a, torch::Tensor b) {
  auto c = a.clone();
  c += b;
  c *= 2;
  return {-a + 2 * b - 1, 1 / (a * a + 1), (a > b) & ~(a == 0), a % 2, c};
}

std::vector<torch::Tensor> slices(torch::Tensor x) {
  auto edited = x.clone();
  edited.index_put_({Slice(), 0}, -1);
  edited[1][2] = 9;
  return {x.index({Slice(1, None), Slice(None, None, 2)}), x.index({Ellipsis, None}), x.index({x > 0}), x[-1], edited};
}

torch::Tensor unit_rows(torch::Tensor x) { return F::normalize(x, F::NormalizeFuncOptions().p(2).dim(1)); }

torch::Tensor row_sums(torch::Tensor x) {
  auto out = torch::zeros({x.size(0)});
  auto from = x.accessor<float, 2>();
  auto to = out.accessor<float, 1>();
  at::parallel_for(0, x.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t j = 0; j < from.size(1); ++j) to[i] += from[i][j];
    }
  });
  return out;
}

std::string printed(torch::Tensor x) {
  std::ostringstream stream;
  stream << x << "\n" << x.sizes() << " " << x.dtype() << " " << x.options() << " " << x.sum().item();
  return stream.str();
}
