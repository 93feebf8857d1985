#include <cuda_runtime_api.h>

int overwrite(const void* symbol, int value) { return cudaMemcpyToSymbol(symbol, &value, sizeof value); }
