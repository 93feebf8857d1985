"""On the simulator, a run-time extent that is out of range is a LaunchError."""

import numpy as np
import pytest

import kilnjit as kj
from tests.toolchains.ascend.test_simulator import COMPILERS

pytestmark = [pytest.mark.ascend_sdk, pytest.mark.usefixtures("pto")]

SOURCE = """
#include <pto/pto-inst.hpp>
struct Extents { int rows, columns, loaded_rows, loaded_columns, stored_rows, stored_columns, stride, address, offset; };
__global__ AICORE void copy(__gm__ float* x, __gm__ float* y, Extents e) {
  using namespace pto;
  using Global = GlobalTensor<float, Shape<1, 1, 1, DYNAMIC, DYNAMIC>, Stride<1, 1, 1, DYNAMIC, 1>>;
  Global from(x, {e.loaded_rows, e.loaded_columns}, {e.stride}), to(y, {e.stored_rows, e.stored_columns}, {e.stride});
  Tile<TileType::Vec, float, 2, 64, BLayout::RowMajor, DYNAMIC, DYNAMIC> tile(e.rows, e.columns);
  TASSIGN(tile, e.address);
  TEXPANDS(tile, 0.f);
  TLOAD(tile, from);
  tile.SetValue(e.offset, 5);
  TSTORE(to, tile);
}
extern "C" void call_kernel(float* x, float* y, int* extents) { copy<<<1, nullptr, nullptr>>>(x, y, *(Extents*)extents); }
"""
VALID = {
    "rows": 2,
    "columns": 64,
    "loaded_rows": 2,
    "loaded_columns": 64,
    "stored_rows": 2,
    "stored_columns": 64,
    "stride": 64,
    "address": 0,
    "offset": 0,
}
FAULTS = [
    ({"columns": -16, "loaded_columns": -16}, "ValidCol of a tile is -16, but must be from 0 to 64"),
    ({"columns": 128, "loaded_columns": 128}, "ValidCol of a tile is 128"),
    ({"rows": 1 << 20}, "ValidRow of a tile is 1048576"),
    ({"loaded_rows": -1}, "extent of a global tensor is -1"),
    ({"stored_rows": -2, "stored_columns": -64}, "extent of a global tensor is -2"),
    ({"stored_columns": 1 << 24}, "number of columns that are copied is 16777216"),
    ({"stored_rows": 3}, "number of rows that are copied is 3"),
    ({"stride": 2**31 - 1}, "reach beyond its memory"),
    ({"address": -32}, "address of a tile is -32"),
    ({"offset": -1}, "offset in a tile is -1"),
]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_each_extent_is_checked(compiler):
    copy = kj.inline(SOURCE, "ascend", arch="sim", compiler=compiler).call_kernel
    x, y = np.ones((2, 128), "float32")
    for changes, message in FAULTS:
        with pytest.raises(kj.LaunchError, match=message):
            copy(x, y * 0, np.array(list((VALID | changes).values()), "int32"))
    copy(x * 2, y, np.array(list(VALID.values()), "int32"))
    assert y.tolist() == [5] + [2] * 127
