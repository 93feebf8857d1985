"""Runs a C++ function on NumPy arrays, compiles a CUDA kernel, and launches it if there is a GPU."""

from pathlib import Path

import numpy as np

import kilnjit as kj

HERE = Path(__file__).parent

lib = kj.load(HERE / "saxpy.cpp")
x, y = np.arange(4, dtype="float32"), np.ones(4, dtype="float32")
lib.saxpy(2.0, x, y, len(x))
print(f"saxpy on the host: {y}")

try:
    lib.saxpy(2.0, x.astype("float64"), y, len(x))
except kj.ArgumentError as error:
    print(f"\nA wrong argument is refused:\n{error}\n")

gpu = kj.available("cuda")  # With no arch=, it needs a GPU to build for.
add = kj.load(HERE / "add.cu", arch=None if gpu else "90").kernel("add")[np.float32, 256]
built = add.compile()
print(f"compiled {built.signature}: {built.resources.registers} registers")

try:
    # Any CUDA array will do: torch, CuPy or JAX. This demo needs none of them, so it asks the runtime for memory.
    memory = kj.inline(
        """
        cudaError_t upload(void** to, const void* from, size_t size) {
          const cudaError_t status = cudaMalloc(to, size);
          return status ? status : cudaMemcpy(*to, from, size, cudaMemcpyDefault);
        }
        cudaError_t download(void* to, const void* from, size_t size) {
          return cudaMemcpy(to, from, size, cudaMemcpyDefault);
        }
        """,
        "cuda",
    )
    address = np.zeros(1, "uint64")
    memory.upload(address, y, y.nbytes)
except (kj.ToolchainError, kj.LaunchError) as error:
    print(f"There is no GPU to launch it on: {error}")
else:
    on_gpu = kj.pointer(address[0])
    add(on_gpu, on_gpu, on_gpu, len(y), grid=1, block=256)
    memory.download(y, on_gpu, y.nbytes)
    print(f"added to itself on the GPU: {y}")
