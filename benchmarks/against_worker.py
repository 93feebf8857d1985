"""Times whichever kilnjit is on the path, for against.py. It uses only what every release has."""

import sys
import time
import timeit

HOST = """
void add(const float* x, const float* y, float* out, int n) { for (int i = 0; i < n; ++i) out[i] = x[i] + y[i]; }
struct Params { const float *x, *y; float* out; int n; };
void add_struct(Params p) { add(p.x, p.y, p.out, p.n); }
"""
KERNEL = """
__global__ void add(const float* x, const float* y, float* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] + y[threadIdx.x];
}"""
SHAPES = "x[n], y[n] -> out[n]"


def start(program):
    """Return the seconds from importing kilnjit to the first result."""
    import numpy as np

    x, y, out = np.ones((3, 8), "float32")
    began = time.perf_counter()
    import kilnjit as kj

    if program == "an operator":
        out = kj.op(kj.inline(HOST).add, SHAPES)(x, y)
    else:
        variable = "int calls; int count() { return ++calls; }" if "variable" in program else ""
        kj.inline(HOST + variable).add(x, y, out, 8)
    seconds = time.perf_counter() - began
    assert (out == 2).all()
    return seconds


def calls(device):
    """Print the names of the measures, and then the time of each that is asked for."""
    import torch

    import kilnjit as kj
    from kilnjit.torch import custom_op

    on_gpu = device == "cuda"
    f = kj.inline(KERNEL, "cuda").kernel() if on_gpu else kj.inline(HOST).add
    launch = {"grid": 1, "block": 32} if on_gpu else {}
    x, y, out = (torch.ones(8, device=device) for _ in range(3))
    op = kj.op(f, SHAPES, **launch)
    custom_op("against::add", op)
    step = f.bind(x, y, out, 8, **launch)
    names = {"f": f, "op": op, "step": step, "x": x, "y": y, "out": out, "dispatched": torch.ops.against.add.default}
    kind = "Kernel" if on_gpu else "Host function"
    statements = {
        f"{kind}, with torch tensors": "f(x, y, out, 8, grid=1, block=32)" if on_gpu else "f(x, y, out, 8)",
        f"{kind}, as a step": "step()",
        f"{kind}, as an op": "op(x, y)",
        f"{kind}, through torch.ops": "dispatched(x, y)",
    }
    if not on_gpu:
        names |= {"a": x.numpy(), "b": y.numpy(), "c": out.numpy(), "g": kj.inline(HOST).add_struct}
        names["fields"] = {"x": x, "y": y, "out": out, "n": 8}
        statements[f"{kind}, with NumPy arrays"] = "f(a, b, c, 8)"
        statements[f"{kind}, as an op on NumPy arrays"] = "op(a, b)"
        statements[f"{kind}, with a struct's fields"] = "g(fields)"
    setup = f"{', '.join(names)} = values"
    timers = {name: timeit.Timer(code, setup, globals={"values": names.values()}) for name, code in statements.items()}
    count = 500 if on_gpu else 10_000
    for timer in timers.values():
        timer.timeit(count)
    assert (out == 2).all()
    assert (op(x, y) == 2).all()
    print("|".join(timers), flush=True)
    for line in sys.stdin:
        seconds = timers[line.strip()].timeit(count) / count
        if on_gpu:
            torch.cuda.synchronize()
        print(seconds, flush=True)


if __name__ == "__main__":
    del sys.path[0]  # This folder has modules whose names others use.
    if sys.argv[1] == "start":
        print(start(sys.argv[2]))
    else:
        calls(sys.argv[2])
