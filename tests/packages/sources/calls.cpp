// One case for each runtime call that takes a kernel or a variable. In each case, that call is the first use.
#include <cstring>

#include "harness.h"

void* kernel();          // It writes 1.
void* earlier_kernel();  // It writes 2.
const void* variable();  // It starts as 5.

namespace {

constexpr cudaMemcpyKind kOnDevice = cudaMemcpyDeviceToDevice;

struct Launch {
  int* out = new_output();
  void* arguments[1] = {&out};
  cudaLaunchAttribute cluster = {};

  cudaLaunchConfig_t config(unsigned attribute_count) {
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim.x = 2;
    cluster.val.clusterDim.y = cluster.val.clusterDim.z = 1;
    return {dim3(2), dim3(32), 0, nullptr, &cluster, attribute_count};
  }

  cudaKernelNodeParams kernel_node(void* function) { return {function, dim3(1), dim3(1), 0, arguments, nullptr}; }

  void describe(cudaGraphNodeParams& node) {
    node.kernel.func = kernel();
    node.kernel.gridDim = node.kernel.blockDim = dim3(1);
    node.kernel.kernelParams = arguments;
  }

  void run(size_t shared = 0) {
    CHECK(cudaLaunchKernel(static_cast<const void*>(kernel()), dim3(1), dim3(1), arguments, shared, nullptr));
    expect(out, 1);
  }
};

struct Graph : Launch {
  cudaGraph_t graph = nullptr;
  cudaGraphNode_t node = nullptr;
  cudaGraphExec_t executable = nullptr;

  Graph() { CHECK(cudaGraphCreate(&graph, 0)); }

  void add_earlier_kernel() {
    const cudaKernelNodeParams values = kernel_node(earlier_kernel());
    CHECK(cudaGraphAddKernelNode(&node, graph, nullptr, 0, &values));
  }

  void add_earlier_copy() {
    CHECK(cudaGraphAddMemcpyNode1D(&node, graph, nullptr, 0, new_output(), new_output(), sizeof(int), kOnDevice));
  }

  void instantiate() { CHECK(cudaGraphInstantiate(&executable, graph, 0ull)); }

  void launch() {
    if (!executable) instantiate();
    CHECK(cudaGraphLaunch(executable, nullptr));
  }

  void expect_output(int expected) {
    launch();
    expect(out, expected);
  }
};

void expect_variable(int expected) {
  int* out = new_output();
  CHECK(cudaMemcpyFromSymbol(out, variable(), sizeof(int), 0, kOnDevice));
  expect(out, expected);
}

// In a .cu file, a pointer of any other type selects one of the header's templates, which calls another function.
const void* address() { return kernel(); }

}  // namespace

CASE(cudaLaunchKernel) { Launch().run(); }

CASE(cudaLaunchCooperativeKernel) {
  Launch launch;
  CHECK(cudaLaunchCooperativeKernel(address(), dim3(1), dim3(1), launch.arguments, 0, nullptr));
  expect(launch.out, 1);
}

CASE(cudaLaunchKernelExC) {
  Launch launch;
  const cudaLaunchConfig_t config = launch.config(1);
  CHECK(cudaLaunchKernelExC(&config, address(), launch.arguments));
  expect(launch.out, 1);
}

CASE(cudaGetKernel) {
  Launch launch;
  cudaKernel_t handle = nullptr;
  CHECK(cudaGetKernel(&handle, address()));
  CHECK(cudaLaunchKernel(static_cast<const void*>(handle), dim3(1), dim3(1), launch.arguments, 0, nullptr));
  expect(launch.out, 1);
}

CASE(cudaGetFuncBySymbol) {
  cudaFunction_t function = nullptr;
  CHECK(cudaGetFuncBySymbol(&function, address()));
  EXPECT_ON_GPU(function);
}

CASE(cudaFuncGetName) {
  const char* name = "";
  CHECK(cudaFuncGetName(&name, address()));
  EXPECT_ON_GPU(std::strstr(name, "put"));
}

#ifdef HAS_PARAM_COUNT
CASE(cudaFuncGetParamCount) {
  size_t count = 0;
  CHECK(cudaFuncGetParamCount(address(), &count));
  EXPECT_ON_GPU(count == 1);
}
#endif

CASE(cudaFuncGetParamInfo) {
  size_t offset = 1, size = 0;
  CHECK(cudaFuncGetParamInfo(address(), 0, &offset, &size));
  EXPECT_ON_GPU(offset == 0 && size == sizeof(int*));
}

CASE(cudaFuncGetAttributes) {
  cudaFuncAttributes attributes = {};
  CHECK(cudaFuncGetAttributes(&attributes, address()));
  EXPECT_ON_GPU(attributes.numRegs > 0 && attributes.maxThreadsPerBlock == 1024);
}

CASE(cudaFuncSetAttribute) {
  CHECK(cudaFuncSetAttribute(address(), cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10));
  Launch().run(64 << 10);
}

CASE(cudaFuncSetCacheConfig) {
  CHECK(cudaFuncSetCacheConfig(address(), cudaFuncCachePreferShared));
  Launch().run();
}

CASE(cudaFuncSetSharedMemConfig) {
  CHECK(cudaFuncSetSharedMemConfig(address(), cudaSharedMemBankSizeDefault));
  Launch().run();
}

CASE(cudaOccupancyAvailableDynamicSMemPerBlock) {
  size_t shared = 0;
  CHECK(cudaOccupancyAvailableDynamicSMemPerBlock(&shared, address(), 8, 32));
  EXPECT_ON_GPU(shared > 0);
}

CASE(cudaOccupancyMaxActiveBlocksPerMultiprocessor) {
  int blocks = 0;
  CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, address(), 32, 0));
  EXPECT_ON_GPU(blocks > 0);
}

CASE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags) {
  int blocks = 0;
  CHECK(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(&blocks, address(), 32, 0, cudaOccupancyDefault));
  EXPECT_ON_GPU(blocks > 0);
}

CASE(cudaOccupancyMaxActiveClusters) {
  Launch launch;
  const cudaLaunchConfig_t config = launch.config(1);
  int clusters = 0;
  CHECK(cudaOccupancyMaxActiveClusters(&clusters, address(), &config));
  EXPECT_ON_GPU(clusters > 0);
}

CASE(cudaOccupancyMaxPotentialClusterSize) {
  Launch launch;
  const cudaLaunchConfig_t config = launch.config(0);
  int size = 0;
  CHECK(cudaOccupancyMaxPotentialClusterSize(&size, address(), &config));
  EXPECT_ON_GPU(size > 0);
}

CASE(cudaGraphAddKernelNode) {
  Graph graph;
  const cudaKernelNodeParams values = graph.kernel_node(kernel());
  CHECK(cudaGraphAddKernelNode(&graph.node, graph.graph, nullptr, 0, &values));
  graph.expect_output(1);
}

CASE(cudaGraphKernelNodeSetParams) {
  Graph graph;
  graph.add_earlier_kernel();
  const cudaKernelNodeParams values = graph.kernel_node(kernel());
  CHECK(cudaGraphKernelNodeSetParams(graph.node, &values));
  graph.expect_output(1);
}

CASE(cudaGraphExecKernelNodeSetParams) {
  Graph graph;
  graph.add_earlier_kernel();
  graph.instantiate();
  const cudaKernelNodeParams values = graph.kernel_node(kernel());
  CHECK(cudaGraphExecKernelNodeSetParams(graph.executable, graph.node, &values));
  graph.expect_output(1);
}

CASE(cudaGraphAddNode) {
  Graph graph;
  cudaGraphNodeParams values = {cudaGraphNodeTypeKernel};
  graph.describe(values);
#if CUDART_VERSION < 13000
  CHECK(cudaGraphAddNode(&graph.node, graph.graph, nullptr, 0, &values));
#else
  CHECK(cudaGraphAddNode(&graph.node, graph.graph, nullptr, nullptr, 0, &values));
#endif
  graph.expect_output(1);
}

CASE(cudaGraphNodeSetParams) {
  Graph graph;
  graph.add_earlier_kernel();
  cudaGraphNodeParams values = {cudaGraphNodeTypeKernel};
  graph.describe(values);
  CHECK(cudaGraphNodeSetParams(graph.node, &values));
  graph.expect_output(1);
}

CASE(cudaGraphExecNodeSetParams) {
  Graph graph;
  graph.add_earlier_kernel();
  graph.instantiate();
  cudaGraphNodeParams values = {cudaGraphNodeTypeKernel};
  graph.describe(values);
  CHECK(cudaGraphExecNodeSetParams(graph.executable, graph.node, &values));
  graph.expect_output(1);
}

#if CUDART_VERSION < 13000
CASE(cudaGraphAddNode_v2) {
  Graph graph;
  cudaGraphNodeParams values = {cudaGraphNodeTypeKernel};
  graph.describe(values);
  CHECK(cudaGraphAddNode_v2(&graph.node, graph.graph, nullptr, nullptr, 0, &values));
  graph.expect_output(1);
}

CASE(cudaLaunchCooperativeKernelMultiDevice) {
  Launch launch;
  cudaLaunchParams values = {kernel(), dim3(1), dim3(1), launch.arguments, 0, nullptr};
  CHECK(cudaStreamCreate(&values.stream));
  CHECK(cudaLaunchCooperativeKernelMultiDevice(&values, 1, 0));
  expect(launch.out, 1);
}
#endif

CASE(cudaGetSymbolAddress) {
  void* place = nullptr;
  CHECK(cudaGetSymbolAddress(&place, variable()));
  expect(static_cast<int*>(place), 5);
}

CASE(cudaGetSymbolSize) {
  size_t size = 0;
  CHECK(cudaGetSymbolSize(&size, variable()));
  EXPECT_ON_GPU(size == sizeof(int));
}

CASE(cudaMemcpyToSymbol) {
  CHECK(cudaMemcpyToSymbol(variable(), new_output(6), sizeof(int), 0, kOnDevice));
  expect_variable(6);
}

CASE(cudaMemcpyFromSymbol) { expect_variable(5); }

CASE(cudaMemcpyToSymbolAsync) {
  CHECK(cudaMemcpyToSymbolAsync(variable(), new_output(6), sizeof(int), 0, kOnDevice, nullptr));
  expect_variable(6);
}

CASE(cudaMemcpyFromSymbolAsync) {
  int* out = new_output();
  CHECK(cudaMemcpyFromSymbolAsync(out, variable(), sizeof(int), 0, kOnDevice, nullptr));
  expect(out, 5);
}

CASE(cudaGraphAddMemcpyNodeToSymbol) {
  Graph graph;
  const int* from = new_output(6);
  CHECK(cudaGraphAddMemcpyNodeToSymbol(&graph.node, graph.graph, nullptr, 0, variable(), from, 4, 0, kOnDevice));
  graph.launch();
  expect_variable(6);
}

CASE(cudaGraphAddMemcpyNodeFromSymbol) {
  Graph graph;
  CHECK(cudaGraphAddMemcpyNodeFromSymbol(&graph.node, graph.graph, nullptr, 0, graph.out, variable(), 4, 0, kOnDevice));
  graph.expect_output(5);
}

CASE(cudaGraphMemcpyNodeSetParamsToSymbol) {
  Graph graph;
  graph.add_earlier_copy();
  CHECK(cudaGraphMemcpyNodeSetParamsToSymbol(graph.node, variable(), new_output(6), 4, 0, kOnDevice));
  graph.launch();
  expect_variable(6);
}

CASE(cudaGraphMemcpyNodeSetParamsFromSymbol) {
  Graph graph;
  graph.add_earlier_copy();
  CHECK(cudaGraphMemcpyNodeSetParamsFromSymbol(graph.node, graph.out, variable(), 4, 0, kOnDevice));
  graph.expect_output(5);
}

CASE(cudaGraphExecMemcpyNodeSetParamsToSymbol) {
  Graph graph;
  graph.add_earlier_copy();
  graph.instantiate();
  const int* from = new_output(6);
  CHECK(cudaGraphExecMemcpyNodeSetParamsToSymbol(graph.executable, graph.node, variable(), from, 4, 0, kOnDevice));
  graph.launch();
  expect_variable(6);
}

CASE(cudaGraphExecMemcpyNodeSetParamsFromSymbol) {
  Graph graph;
  graph.add_earlier_copy();
  graph.instantiate();
  CHECK(cudaGraphExecMemcpyNodeSetParamsFromSymbol(graph.executable, graph.node, graph.out, variable(), 4, 0, kOnDevice));
  graph.expect_output(5);
}
