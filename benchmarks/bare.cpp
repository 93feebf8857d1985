// The floor: the same driver calls, in a loop in C.
#include <cuda.h>

#include <chrono>
#include <stdexcept>

static void check(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("a driver call failed");
}

template <class Body>
static double seconds_each(int count, Body body) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

void* load_kernel(const void* image, const char* name) {
  CUmodule module;
  CUfunction function;
  check(cuModuleLoadData(&module, image));
  check(cuModuleGetFunction(&function, module, name));
  return function;
}

double launches(void* function, const float* x, const float* y, float* out, int n, int count, CUstream stream) {
  void* arguments[] = {&x, &y, &out, &n};
  const CUlaunchConfig config{1, 1, 1, 256, 1, 1, 0, stream, nullptr, 0};
  return seconds_each(count, [&] { check(cuLaunchKernelEx(&config, static_cast<CUfunction>(function), arguments, nullptr)); });
}

// Three maps of square bf16 matrices, made anew for each launch of DeepGEMM's GEMM.
double gemm_launches(void* function, void* a, void* b, void* d, unsigned size, int count, CUstream stream) {
  constexpr unsigned kShared = 213248;
  const auto kernel = static_cast<CUfunction>(function);
  check(cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kShared));
  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {2, 1, 1};
  const CUlaunchConfig config{132, 1, 1, 384, 1, 1, kShared, stream, &cluster, 1};
  return seconds_each(count, [&] {
    CUtensorMap maps[3];
    void* const data[] = {a, b, d};
    for (int i = 0; i < 3; ++i) {
      const cuuint64_t shape[] = {size, size}, stride = size * 2;
      const cuuint32_t box[] = {64, i == 1 ? 256u : 128u}, steps[] = {1, 1};
      check(cuTensorMapEncodeTiled(maps + i, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, data[i], shape, &stride, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    }
    int* layout = nullptr;
    void* arguments[] = {&layout, &size, &size, &size, maps, maps + 1, maps + 2};
    check(cuLaunchKernelEx(&config, kernel, arguments, nullptr));
  });
}

// The kernel takes one struct, whose bytes these are.
double struct_launches(void* function, void* bytes, int count, CUstream stream) {
  const CUlaunchConfig config{1, 1, 1, 256, 1, 1, 0, stream, nullptr, 0};
  const auto kernel = static_cast<CUfunction>(function);
  return seconds_each(count, [&] { check(cuLaunchKernelEx(&config, kernel, &bytes, nullptr)); });
}
