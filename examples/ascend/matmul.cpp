// c = a @ b on the cube cores, from float16 to float32. All three are row-major, with sizes that are multiples of 32.
#include <cstdint>
#include <pto/pto-inst.hpp>

template <int kTile>
__global__ AICORE void matmul(__gm__ uint8_t* a, __gm__ uint8_t* b, __gm__ uint8_t* c, int m, int n, int k) {
#if __CCE_AICORE__ == 220 && defined(__DAV_C220_CUBE__)
  using namespace pto;
  using Square = Shape<1, 1, 1, kTile, kTile>;
  using Rows = Stride<1, 1, 1, DYNAMIC, 1>;
  using Staged = Tile<TileType::Mat, half, kTile, kTile, BLayout::ColMajor, kTile, kTile, SLayout::RowMajor>;
  Staged staged_a, staged_b;
  TileLeft<half, kTile, kTile> left;
  TileRight<half, kTile, kTile> right;
  TileAcc<float, kTile, kTile> total;
  TASSIGN(staged_a, 0);
  TASSIGN(staged_b, 2 * kTile * kTile);
  TASSIGN(left, 0);
  TASSIGN(right, 0);
  TASSIGN(total, 0);

  const int across = n / kTile;
  for (int tile = block_idx; tile < m / kTile * across; tile += block_num) {
    const int row = tile / across * kTile, column = tile % across * kTile;
    for (int depth = 0; depth < k; depth += kTile) {
      GlobalTensor<half, Square, Rows> from_a((__gm__ half*)a + row * k + depth, {}, {k});
      GlobalTensor<half, Square, Rows> from_b((__gm__ half*)b + depth * n + column, {}, {n});
      TLOAD(staged_a, from_a);
      TLOAD(staged_b, from_b);
      pipe_barrier(PIPE_ALL);
      TMOV(left, staged_a);
      TMOV(right, staged_b);
      pipe_barrier(PIPE_ALL);
      if (depth == 0) {
        TMATMUL(total, left, right);
      } else {
        TMATMUL_ACC(total, total, left, right);
      }
      pipe_barrier(PIPE_ALL);
    }
    GlobalTensor<float, Square, Rows> to((__gm__ float*)c + row * n + column, {}, {n});
    TSTORE(to, total);
    pipe_barrier(PIPE_ALL);
  }
#endif
}

extern "C" void call_kernel(uint32_t blockDim, void* stream, uint8_t* a, uint8_t* b, uint8_t* c, int m, int n, int k) {
  matmul<32><<<blockDim, nullptr, stream>>>(a, b, c, m, n, k);
}
