#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>
#include <thrust/device_ptr.h>
#include <thrust/execution_policy.h>
#include <thrust/sort.h>
#include <thrust/transform.h>
#include <thrust/unique.h>
#include <tuple>

struct Magnitude {
    __host__ __device__ int operator()(int value) const { return value < 0 ? -value : value; }
};

// Returns the distinct absolute values in order, and how many there are.
std::tuple<torch::Tensor, int64_t> unique_magnitudes(torch::Tensor x) {
    auto work = x.to(torch::kInt32).flatten().clone();
    auto policy = thrust::cuda::par.on(c10::cuda::getCurrentCUDAStream().stream());
    thrust::device_ptr<int> first(work.data_ptr<int>());
    thrust::device_ptr<int> last = first + work.numel();
    thrust::transform(policy, first, last, first, Magnitude());
    thrust::sort(policy, first, last);
    const int64_t count = thrust::unique(policy, first, last) - first;
    return std::make_tuple(work.narrow(0, 0, count), count);
}
