// Defines kilnjit::Tensor, an array argument that carries its shape and strides. It works on the host and the device.
#pragma once

#ifdef __CUDACC__
#define KILNJIT_HOST_DEVICE __host__ __device__
#else
#define KILNJIT_HOST_DEVICE
#endif

namespace kilnjit {

// Template parameters have long names here because users define macros such as T and N.
template <class KjElement, int KjRank>
struct Tensor {
  static_assert(KjRank >= 1 && KjRank <= 64, "a kilnjit::Tensor has 1 to 64 dimensions");

  KjElement* data;
  long long shape[KjRank];
  long long strides[KjRank];  // Strides are counted in elements, and may be zero or negative.

  KILNJIT_HOST_DEVICE long long size(int kj_axis) const { return shape[kj_axis]; }
  KILNJIT_HOST_DEVICE long long stride(int kj_axis) const { return strides[kj_axis]; }

  KILNJIT_HOST_DEVICE long long numel() const {
    long long kj_count = 1;
    for (int kj_axis = 0; kj_axis < KjRank; ++kj_axis) {
      kj_count *= shape[kj_axis];
    }
    return kj_count;
  }

  // Returns the element at these indices, one for each dimension. Bounds are not checked.
  template <class... KjIndex>
  KILNJIT_HOST_DEVICE KjElement& operator()(KjIndex... kj_index) const {
    static_assert(sizeof...(KjIndex) == KjRank, "give one index for each dimension");
    const long long kj_at[] = {static_cast<long long>(kj_index)...};
    long long kj_offset = 0;
    for (int kj_axis = 0; kj_axis < KjRank; ++kj_axis) {
      kj_offset += kj_at[kj_axis] * strides[kj_axis];
    }
    return data[kj_offset];
  }
};

}  // namespace kilnjit
