// z = x + y in float16, on the vector cores. N must be a multiple of 16, since tiles move 32 bytes at a time.
#include <cstdint>
#include <pto/pto-inst.hpp>

extern "C" __global__ AICORE void add(__gm__ uint8_t* x, __gm__ uint8_t* y, __gm__ uint8_t* z, int n) {
#if __CCE_AICORE__ == 220 && defined(__DAV_C220_VEC__)
  using namespace pto;
  constexpr int kWidth = 1024;
  using Row = GlobalTensor<half, Shape<1, 1, 1, 1, DYNAMIC>, Stride<kWidth, kWidth, kWidth, kWidth, 1>>;
  using RowTile = Tile<TileType::Vec, half, 1, kWidth, BLayout::RowMajor, 1, DYNAMIC>;
  set_mask_norm();
  set_vector_mask(-1, -1);

  const int core = get_block_idx() * get_subblockdim() + get_subblockid();
  const int cores = get_block_num() * get_subblockdim();
  for (int start = core * kWidth; start < n; start += cores * kWidth) {
    const int width = n - start < kWidth ? n - start : kWidth;
    Row left((__gm__ half*)x + start, {width}), right((__gm__ half*)y + start, {width});
    Row sum((__gm__ half*)z + start, {width});
    RowTile a(width), b(width), c(width);
    TASSIGN(a, 0);
    TASSIGN(b, 2 * kWidth);
    TASSIGN(c, 4 * kWidth);

    TLOAD(a, left);
    TLOAD(b, right);
    set_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);
    wait_flag(PIPE_MTE2, PIPE_V, EVENT_ID0);
    TADD(c, a, b);
    set_flag(PIPE_V, PIPE_MTE3, EVENT_ID1);
    wait_flag(PIPE_V, PIPE_MTE3, EVENT_ID1);
    TSTORE(sum, c);
    pipe_barrier(PIPE_ALL);
  }
#endif
}

extern "C" void call_kernel(uint32_t blockDim, void* stream, uint8_t* x, uint8_t* y, uint8_t* z, int N) {
  add<<<blockDim, nullptr, stream>>>(x, y, z, N);
}
