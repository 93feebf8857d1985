// Wraps each function of the CUDA runtime that takes the address of a kernel or of a device variable.
// interception.py links these wrappers into an object, and sends the object's calls to them.
//
// All the code is inline, so that a library keeps one copy for all of its objects.
#include "sources.h"

using namespace kilnjit::on_demand_1;

#define WRAPPER extern "C" inline __attribute__((used))

// Registration. The handle that NVIDIA's generated code passes around is our Source.

WRAPPER void** __wrap___cudaRegisterFatBinary(void* wrapper) {
  return reinterpret_cast<void**>(begin_source(static_cast<__fatBinC_Wrapper_t*>(wrapper)->data));
}

WRAPPER void __wrap___cudaRegisterFunction(Source* source, const char* address, char*, const char* symbol, int, uint3*,
                                           uint3*, dim3*, dim3*, int*) {
  add_entity(*source, address, symbol);
}

WRAPPER void __wrap___cudaRegisterVar(Source* source, char* address, char*, const char* symbol, int, size_t size,
                                      int is_constant, int) {
  Entity& variable = add_entity(*source, address, symbol);
  variable.is_variable = true;
  variable.size = size;
  variable.is_constant = is_constant;
}

WRAPPER void __wrap___cudaRegisterFatBinaryEnd(Source* source) { end_source(*source); }

WRAPPER void __wrap___cudaUnregisterFatBinary(Source* source) { remove_source(*source); }

// Other calls. A function whose declaration differs from the header's is a compile error.

#define WRAP(name, address, parameters, arguments)                               \
  extern "C" __attribute__((visibility("default"))) cudaError_t name parameters; \
  WRAPPER cudaError_t __wrap_##name parameters {                                 \
    prepare(address);                                                            \
    return name arguments;                                                       \
  }

// With a default stream per thread, the header renames a function by adding `suffix`.
#define WRAP_BOTH(name, suffix, address, parameters, arguments) \
  WRAP(name, address, parameters, arguments)                    \
  WRAP(name##suffix, address, parameters, arguments)

namespace kilnjit::on_demand_1 {

inline const void* kernel_in(const cudaKernelNodeParams* node) { return node ? node->func : nullptr; }

inline const void* kernel_in(const cudaGraphNodeParams* node) {
  return node && node->type == cudaGraphNodeTypeKernel ? node->kernel.func : nullptr;
}

}  // namespace kilnjit::on_demand_1

// clang-format off

// Launches. Since CUDA 13, `<<<...>>>` calls __cudaGetKernel once, and then launches by the handle that it returned.
WRAP(__cudaGetKernel, kernel, (cudaKernel_t* handle, const void* kernel), (handle, kernel))
WRAP_BOTH(cudaLaunchKernel, _ptsz, kernel,
          (const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream),
          (kernel, grid, block, arguments, shared, stream))
WRAP_BOTH(cudaLaunchCooperativeKernel, _ptsz, kernel,
          (const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream),
          (kernel, grid, block, arguments, shared, stream))
WRAP_BOTH(cudaLaunchKernelExC, _ptsz, kernel,
          (const cudaLaunchConfig_t* launch, const void* kernel, void** arguments), (launch, kernel, arguments))
#if CUDART_VERSION < 13000
// Every device must launch the same kernel.
WRAP(cudaLaunchCooperativeKernelMultiDevice, launches && count ? launches->func : nullptr,
     (cudaLaunchParams* launches, unsigned count, unsigned flags), (launches, count, flags))
#endif

// Handles and attributes.
WRAP(cudaGetKernel, kernel, (cudaKernel_t* handle, const void* kernel), (handle, kernel))
WRAP(cudaGetFuncBySymbol, kernel, (cudaFunction_t* handle, const void* kernel), (handle, kernel))
WRAP(cudaFuncGetName, kernel, (const char** name, const void* kernel), (name, kernel))
WRAP(cudaFuncGetParamCount, kernel, (const void* kernel, size_t* count), (kernel, count))
WRAP(cudaFuncGetParamInfo, kernel,
     (const void* kernel, size_t index, size_t* offset, size_t* size), (kernel, index, offset, size))
WRAP(cudaFuncGetAttributes, kernel, (cudaFuncAttributes* attributes, const void* kernel), (attributes, kernel))
WRAP(cudaFuncSetAttribute, kernel, (const void* kernel, cudaFuncAttribute name, int value), (kernel, name, value))
WRAP(cudaFuncSetCacheConfig, kernel, (const void* kernel, cudaFuncCache value), (kernel, value))
WRAP(cudaFuncSetSharedMemConfig, kernel, (const void* kernel, cudaSharedMemConfig value), (kernel, value))

// Occupancy.
WRAP(cudaOccupancyAvailableDynamicSMemPerBlock, kernel,
     (size_t* shared, const void* kernel, int blocks, int threads), (shared, kernel, blocks, threads))
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessor, kernel,
     (int* blocks, const void* kernel, int threads, size_t shared), (blocks, kernel, threads, shared))
WRAP(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, kernel,
     (int* blocks, const void* kernel, int threads, size_t shared, unsigned flags),
     (blocks, kernel, threads, shared, flags))
WRAP(cudaOccupancyMaxActiveClusters, kernel,
     (int* clusters, const void* kernel, const cudaLaunchConfig_t* launch), (clusters, kernel, launch))
WRAP(cudaOccupancyMaxPotentialClusterSize, kernel,
     (int* size, const void* kernel, const cudaLaunchConfig_t* launch), (size, kernel, launch))

// Kernels in graphs.
WRAP(cudaGraphAddKernelNode, kernel_in(values),
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, size_t count,
      const cudaKernelNodeParams* values),
     (node, graph, earlier, count, values))
WRAP(cudaGraphKernelNodeSetParams, kernel_in(values),
     (cudaGraphNode_t node, const cudaKernelNodeParams* values), (node, values))
WRAP(cudaGraphExecKernelNodeSetParams, kernel_in(values),
     (cudaGraphExec_t graph, cudaGraphNode_t node, const cudaKernelNodeParams* values), (graph, node, values))
WRAP(cudaGraphNodeSetParams, kernel_in(values), (cudaGraphNode_t node, cudaGraphNodeParams* values), (node, values))
WRAP(cudaGraphExecNodeSetParams, kernel_in(values),
     (cudaGraphExec_t graph, cudaGraphNode_t node, cudaGraphNodeParams* values), (graph, node, values))
#if CUDART_VERSION < 13000
WRAP(cudaGraphAddNode, kernel_in(values),
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, size_t count,
      cudaGraphNodeParams* values),
     (node, graph, earlier, count, values))
WRAP(cudaGraphAddNode_v2, kernel_in(values),
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, const cudaGraphEdgeData* edges,
      size_t count, cudaGraphNodeParams* values),
     (node, graph, earlier, edges, count, values))
#else
WRAP(cudaGraphAddNode, kernel_in(values),
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, const cudaGraphEdgeData* edges,
      size_t count, cudaGraphNodeParams* values),
     (node, graph, earlier, edges, count, values))
#endif

// Variables.
WRAP(cudaGetSymbolAddress, variable, (void** address, const void* variable), (address, variable))
WRAP(cudaGetSymbolSize, variable, (size_t* size, const void* variable), (size, variable))
WRAP_BOTH(cudaMemcpyToSymbol, _ptds, variable,
          (const void* variable, const void* from, size_t size, size_t offset, cudaMemcpyKind kind),
          (variable, from, size, offset, kind))
WRAP_BOTH(cudaMemcpyFromSymbol, _ptds, variable,
          (void* to, const void* variable, size_t size, size_t offset, cudaMemcpyKind kind),
          (to, variable, size, offset, kind))
WRAP_BOTH(cudaMemcpyToSymbolAsync, _ptsz, variable,
          (const void* variable, const void* from, size_t size, size_t offset, cudaMemcpyKind kind,
           cudaStream_t stream),
          (variable, from, size, offset, kind, stream))
WRAP_BOTH(cudaMemcpyFromSymbolAsync, _ptsz, variable,
          (void* to, const void* variable, size_t size, size_t offset, cudaMemcpyKind kind, cudaStream_t stream),
          (to, variable, size, offset, kind, stream))

// Variables in graphs.
WRAP(cudaGraphAddMemcpyNodeToSymbol, variable,
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, size_t count, const void* variable,
      const void* from, size_t size, size_t offset, cudaMemcpyKind kind),
     (node, graph, earlier, count, variable, from, size, offset, kind))
WRAP(cudaGraphAddMemcpyNodeFromSymbol, variable,
     (cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* earlier, size_t count, void* to,
      const void* variable, size_t size, size_t offset, cudaMemcpyKind kind),
     (node, graph, earlier, count, to, variable, size, offset, kind))
WRAP(cudaGraphMemcpyNodeSetParamsToSymbol, variable,
     (cudaGraphNode_t node, const void* variable, const void* from, size_t size, size_t offset, cudaMemcpyKind kind),
     (node, variable, from, size, offset, kind))
WRAP(cudaGraphMemcpyNodeSetParamsFromSymbol, variable,
     (cudaGraphNode_t node, void* to, const void* variable, size_t size, size_t offset, cudaMemcpyKind kind),
     (node, to, variable, size, offset, kind))
WRAP(cudaGraphExecMemcpyNodeSetParamsToSymbol, variable,
     (cudaGraphExec_t graph, cudaGraphNode_t node, const void* variable, const void* from, size_t size, size_t offset,
      cudaMemcpyKind kind),
     (graph, node, variable, from, size, offset, kind))
WRAP(cudaGraphExecMemcpyNodeSetParamsFromSymbol, variable,
     (cudaGraphExec_t graph, cudaGraphNode_t node, void* to, const void* variable, size_t size, size_t offset,
      cudaMemcpyKind kind),
     (graph, node, to, variable, size, offset, kind))
