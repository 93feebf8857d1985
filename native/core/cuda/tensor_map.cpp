#include "core/tensor_map.h"

#include <kilnjit/detail/tensor_map_bit.h>

#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "core/cuda/driver.h"
#include "core/cuda/table.h"

namespace kilnjit {
namespace {

// The driver's limits.
constexpr int kAlignment = 16;
constexpr long long kMaxExtent = 1ll << 32;
constexpr long long kStrideLimit = 1ll << 40;
constexpr int kMaxBoxExtent = 256;

[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void reject(const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw BadTensorMap{message};
}

[[gnu::cold]] std::string spelled(const AxisValues& numbers) {
  std::string text;
  for (int axis = 0; axis < numbers.count; ++axis) {
    if (axis > 0) text += ", ";
    text += std::to_string(numbers[axis]);
  }
  return numbers.count == 1 ? text : "(" + text + ")";
}

// Maps a width in bytes to the driver's enum: 0 -> 0, `narrowest` -> 1, 2 * `narrowest` -> 2, and so on.
int width_choice(int bytes, int narrowest) { return std::bit_width(static_cast<unsigned>(bytes / narrowest)); }

// The tensor map's shape and strides, outermost axis first. They count elements of `dtype=`, if the user gave one.
struct Layout {
  AxisValues shape;
  AxisValues strides;

  int rank() const { return shape.count; }
};

Layout contiguous_layout(const AxisValues& shape) {
  Layout layout{shape, shape};
  int64_t stride = 1;
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    layout.strides[axis] = stride;
    // Clamp the stride so that it cannot overflow. encode_axes later rejects any stride over the limit.
    stride = static_cast<int64_t>(std::min<__int128>(__int128{stride} * shape[axis], 2 * kStrideLimit));
  }
  return layout;
}

// Reinterprets the layout with a new element size. As with torch's view(dtype), the last axis grows or shrinks.
void change_element_size(Layout& layout, int64_t old_size, int new_size) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    int64_t& elements = axis == layout.rank() - 1 ? layout.shape[axis] : layout.strides[axis];
    if (elements * old_size % new_size != 0) {
      reject("cannot view the array's rows as elements of %d bytes. Give shape= and strides=.", new_size);
    }
    elements = elements * old_size / new_size;
  }
}

void read_own_layout(const Array& array, int element_size, Layout& layout) {
  const int rank = array.ndim;
  if (rank < 1 || rank > kMaxMapRank) reject("needs 1 to 5 dimensions, but got %d. Reshape the array.", rank);
  layout.shape.count = rank;
  layout.strides.count = rank;
  std::memcpy(layout.shape.values, array.shape, rank * sizeof(int64_t));
  array.element_strides(layout.strides.values);
  if (layout.shape[rank - 1] == 1) layout.strides[rank - 1] = 1;
  if (element_size != array.itemsize) change_element_size(layout, array.itemsize, element_size);
}

void check_within_array(const Layout& layout, int element_size, const Array& array) {
  __int128 needed = element_size;
  for (int axis = 0; axis < layout.rank(); ++axis) {
    needed += __int128{layout.shape[axis] - 1} * layout.strides[axis] * element_size;
  }
  const long long available = array.element_count() == 0 ? 0 : array.reach();
  if (needed > available) reject("shape= and strides= reach past the array's %lld bytes.", available);
}

Layout layout_of(const Array& array, const MapRequest& request, int element_size) {
  Layout layout;
  if (request.shape) {
    layout = contiguous_layout(*request.shape);
    if (!request.strides && !array.is_contiguous()) {
      reject("needs strides= as well as shape=, since the array is not contiguous.");
    }
  } else {
    read_own_layout(array, element_size, layout);
  }
  if (request.strides) {
    if (request.strides->count != layout.rank()) {
      reject("strides= needs one number for each of the %d dimensions, but got %s.", layout.rank(),
             spelled(*request.strides).c_str());
    }
    layout.strides = *request.strides;
  }
  if (layout.rank() < 1) reject("shape= needs 1 to 5 dimensions.");
  if (request.shape || request.strides) check_within_array(layout, element_size, array);
  return layout;
}

void encode_axes(const Layout& layout, const AxisValues& box, int element_size, MapEncoding& encoding) {
  const int rank = layout.rank();
  if (box.count != rank) {
    reject("box= needs one number for each of the %d dimensions, but got %s.", rank, spelled(box).c_str());
  }
  if (const long long stride = layout.strides[rank - 1]; stride != 1) {
    reject("needs a stride of 1 on the last axis, but got %lld. For a column-major array, pass its transpose.", stride);
  }
  for (int axis = 0; axis < rank; ++axis) {
    const long long extent = layout.shape[axis];
    long long stride = layout.strides[axis] * element_size;
    if (extent < 1 || extent > kMaxExtent)
      reject("needs 1 to 2**32 elements per axis, but axis %d has %lld.", axis, extent);
    if (box[axis] < 1 || box[axis] > kMaxBoxExtent) {
      reject("box= needs 1 to 256 elements per axis, but got %s.", spelled(box).c_str());
    }
    if (axis < rank - 1) {
      // The stride of a one-element axis is never used, so round the stride up to a value that the driver allows.
      if (extent == 1) stride = std::max(0ll, (stride + kAlignment - 1) / kAlignment * kAlignment);
      if (stride < 0 || stride % kAlignment != 0 || stride >= kStrideLimit) {
        reject("needs strides that are multiples of 16 bytes below 2**40, but axis %d has %lld. Pad the rows.", axis,
               stride);
      }
    }
    const int innermost_first = rank - 1 - axis;
    encoding.shape[innermost_first] = extent;
    encoding.strides[innermost_first] = stride;
    encoding.box[innermost_first] = static_cast<unsigned>(box[axis]);
  }
  encoding.rank = rank;
}

void check_box_row(const MapRequest& request, int element_size) {
  const int row_bytes = static_cast<int>(request.box[request.box.count - 1]) * element_size;
  if (row_bytes % kAlignment != 0) {
    reject("box= needs rows that span a multiple of 16 bytes, but %s has %d.", spelled(request.box).c_str(), row_bytes);
  }
  if (request.swizzle != 0 && row_bytes > request.swizzle) {
    reject("box= needs rows that span at most the swizzle's %d bytes, but %s has %d.", request.swizzle,
           spelled(request.box).c_str(), row_bytes);
  }
}

}  // namespace

MapElement tfloat32_element() { return {cuda::kMapTf32, 4, true}; }

MapElement map_element(Dtype dtype, int64_t size) {
  using namespace cuda;
  switch (dtype) {
    case Dtype::int32: return {kMapI32, 4, false};
    case Dtype::int64: return {kMapI64, 8, false};
    case Dtype::float16: return {kMapF16, 2, true};
    case Dtype::bfloat16: return {kMapBf16, 2, true};
    case Dtype::float32: return {kMapF32, 4, true};
    case Dtype::float64: return {kMapF64, 8, true};
    default: break;
  }
  // The GPU only copies the elements, so a type that the driver lacks can be treated as an unsigned integer.
  switch (size) {
    case 1: return {kMapU8, 1, false};
    case 2: return {kMapU16, 2, false};
    case 4: return {kMapU32, 4, false};
    case 8: return {kMapU64, 8, false};
    default:
      reject("needs elements of 1, 2, 4 or 8 bytes, but got %s. View them as another type with dtype=.",
             name_of(dtype));
  }
}

void make_tensor_map(const Array& array, const MapRequest& request, TensorMap& map) {
  if (!array.is_in_memory_of(cuda::table)) {
    reject("needs an array in GPU memory. Move it to the device first.");
  }
  if (reinterpret_cast<uintptr_t>(array.data) % kAlignment != 0) {
    reject("needs an address that is a multiple of 16, but got %p.", static_cast<void*>(array.data));
  }
  const MapElement element = request.element ? *request.element : map_element(array.dtype, array.itemsize);
  MapEncoding& encoding = map.encoding;
  encoding = {};
  encode_axes(layout_of(array, request, element.size), request.box, element.size, encoding);
  check_box_row(request, element.size);
  if (request.fills_with_nan && !element.is_float) reject("oob_fill='nan' needs 16, 32 or 64-bit floats.");
  encoding.type = element.type;
  encoding.swizzle = width_choice(request.swizzle, 32);
  encoding.l2_promotion = width_choice(request.l2_promotion, 64);
  encoding.nan_fill = request.fills_with_nan;

  static constexpr unsigned kElementSteps[kMaxMapRank] = {1, 1, 1, 1, 1};
  constexpr int kNoInterleave = 0;
  // The driver needs an aligned descriptor, and `map` may not be aligned.
  cuda::TensorMap descriptor;
  const uint64_t* outer_strides = encoding.strides + 1;
  const ContextScope context(cuda::table, array.device);
  const cuda::Result result = cuda::driver().encode_tiled(
      &descriptor, encoding.type, encoding.rank, array.data, encoding.shape, outer_strides, encoding.box, kElementSteps,
      kNoInterleave, encoding.swizzle, encoding.l2_promotion, encoding.nan_fill);
  cuda::check(result, "encoding a tensor map");
  clear_unsafe_bit(&descriptor, encoding.type, encoding.rank, encoding.shape, outer_strides);
  std::memcpy(map.bytes, &descriptor, sizeof descriptor);
  map.address = array.data;
  map.device = array.device;
  map.framework = array.framework;
}

}  // namespace kilnjit
