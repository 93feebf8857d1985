#include <cuda_fp16.h>
#include <mma.h>
#include <torch/extension.h>

using namespace nvcuda;

// One warp computes one 16 x 16 tile of the product.
__global__ void wmma_kernel(const half* a, const half* b, float* c, int n, int k, float alpha) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> right;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> total;
  wmma::fill_fragment(total, 0.0f);
  const int row = blockIdx.y * 16;
  const int col = blockIdx.x * 16;
  for (int i = 0; i < k; i += 16) {
    wmma::load_matrix_sync(left, a + row * k + i, k);
    wmma::load_matrix_sync(right, b + i * n + col, n);
    wmma::mma_sync(total, left, right, total);
  }
  for (int i = 0; i < total.num_elements; ++i) {
    total.x[i] *= alpha;
  }
  wmma::store_matrix_sync(c + row * n + col, total, n, wmma::mem_row_major);
}

static torch::Tensor forward(const torch::Tensor& a, const torch::Tensor& b, float alpha) {
  const int m = a.size(0), k = a.size(1), n = b.size(1);
  TORCH_CHECK_VALUE(m % 16 == 0 && n % 16 == 0 && k % 16 == 0, "every size must be a multiple of 16");
  auto c = torch::empty({m, n}, a.options().dtype(torch::kFloat));
  wmma_kernel<<<dim3(n / 16, m / 16), 32>>>(
      reinterpret_cast<const half*>(a.data_ptr<at::Half>()),
      reinterpret_cast<const half*>(b.data_ptr<at::Half>()),
      c.data_ptr<float>(), n, k, alpha);
  return c;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.doc() = "A matrix product on tensor cores.";
  m.attr("TILE") = 16;
  m.def("forward", &forward, "Returns alpha * a @ b.", py::arg("a"), py::arg("b"), py::arg("alpha") = 1.0f);
}
