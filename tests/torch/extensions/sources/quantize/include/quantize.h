#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

template <typename T>
void launch_quantize(const T* x, int8_t* codes, float* scales, int rows, int cols, cudaStream_t stream);
