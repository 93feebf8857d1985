"""The tests choose how this package is built through variables."""

import json
import os

from setuptools import setup
from torch.utils import cpp_extension

if os.environ.get("WITH_KILNJITS_CLASS"):
    from kilnjit.torch import BuildExtension
else:
    from torch.utils.cpp_extension import BuildExtension

# These two lines, and CppExtension, let a torch that was built without CUDA build the package.
cpp_extension.CUDA_HOME = os.environ["CUDA_HOME"]
link_flags = json.loads(os.environ["CUDART_FLAGS"])

extension = cpp_extension.CppExtension(
    "with_setuptools",
    ["binding.cpp", "small.cu"],
    extra_compile_args={"cxx": ["-g0"], "nvcc": ["-arch=sm_90", "--no-compress"]},
    extra_link_args=link_flags,
)
command = BuildExtension.with_options(use_ninja=not os.environ.get("WITHOUT_NINJA"))
setup(name="with-setuptools", version="1.0", py_modules=[], ext_modules=[extension], cmdclass={"build_ext": command})
