template <class T, int kBlock>
__global__ void __launch_bounds__(kBlock) add(const T* x, const T* y, T* out, int n) {
  const int i = blockIdx.x * kBlock + threadIdx.x;
  if (i < n) out[i] = x[i] + y[i];
}
