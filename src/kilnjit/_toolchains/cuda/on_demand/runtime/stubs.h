// Stands in for the header that fatbinary writes. NVIDIA's generated stub file includes it after crt/host_runtime.h.
// KILNJIT_DATA is the label of the source's data: see `Source` in sources.h.
#include "fatbinary_section.h"

extern "C" const unsigned long long KILNJIT_DATA[];
static const __fatBinC_Wrapper_t __fatDeviceText = {FATBINC_MAGIC, FATBINC_VERSION, KILNJIT_DATA, 0};

// NVIDIA's macros expand in place for each kernel. For a source with a thousand kernels, optimising those expansions is
// most of the host compiler's work. So each macro becomes a call of one function, which does the same.

static __attribute__((noinline, unused)) void __kilnjit_launch(const void* kernel, void** handle, void** arguments) {
  dim3 grid;
  dim3 block;
  size_t shared;
  cudaStream_t stream;
  if (__cudaPopCallConfiguration(&grid, &block, &shared, &stream) != cudaSuccess) return;
#if KILNJIT_CUDA_MAJOR >= 13 && !defined(__NV_LEGACY_LAUNCH)
  cudaKernel_t known = static_cast<cudaKernel_t>(__atomic_load_n(handle, __ATOMIC_ACQUIRE));
  if (!known && __cudaGetKernel(&known, kernel) == cudaSuccess) __atomic_store_n(handle, known, __ATOMIC_RELEASE);
  (void)__cudaLaunchKernel_helper(known, grid, block, arguments, shared, stream);
#else
  (void)handle;
  (void)cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
#endif
}

#undef __cudaLaunch
#define __cudaLaunch(kernel, ...)                            \
  {                                                          \
    static void* __kilnjit_handle;                           \
    (void)__args_idx;                                        \
    __kilnjit_launch(kernel, &__kilnjit_handle, __args_arr); \
  }

static
    __attribute__((noinline, unused)) void __kilnjit_register(void** source, const char* kernel, const char* symbol) {
  __cudaRegisterFunction(source, kernel, const_cast<char*>(symbol), symbol, -1, 0, 0, 0, 0, 0);
}

#undef __cudaRegisterEntry
#define __cudaRegisterEntry(source, kernel, symbol, ...) __kilnjit_register(source, (const char*)kernel, #symbol)
