# Each target sets up what it needs in .venv. The machine needs Python 3.11 or later, make and g++.
PYTHON ?= python3
BIN := .venv/bin
CORE := pyproject.toml CMakeLists.txt $(wildcard native/*/* native/*/*/*) $(wildcard src/kilnjit/include/kilnjit/detail/*)
INSTALL := $(BIN)/python -m pip install --quiet --config-settings=cmake.define.KILNJIT_WERROR=$(if $(CI),ON,OFF)
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-ascend-sdk test-npu test-sanitizers test-install test-matrix lint bench soak fuzz

demo: .venv/demo.done
	$(BIN)/python examples/demo.py

test: .venv/test.done
	$(BIN)/python tests/workloads.py > /dev/null
	$(PYTEST) -m "not slow and not ascend_sdk and not npu"

test-slow: .venv/test.done
	$(BIN)/python tests/workloads.py > /dev/null
	$(PYTEST) -m slow

test-ascend-sdk: .venv/test.done
	$(BIN)/python tests/workloads.py acl pto triton_ascend > /dev/null
	$(PYTEST) -m ascend_sdk

# The call core's own tests. -S keeps the editable install out of the way, and ASan wants to be loaded first.
test-sanitizers: .venv/test.done
	$(INSTALL) --no-deps --upgrade --target build/sanitized --config-settings=cmake.define.KILNJIT_SANITIZE=ON .
	PYTHONPATH=build/sanitized:$(wildcard .venv/lib/*/site-packages) \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc $(BIN)/python -S -m pytest --stand-in --capture=sys \
	tests/call/test_arguments.py tests/call/test_pointers.py tests/call/test_values.py tests/call/test_array_libraries.py \
	tests/call/test_packing.py tests/call/test_tensor_map.py tests/call/test_cuda_launch.py tests/call/test_structs.py \
	tests/op/test_calls.py tests/op/test_expressions.py tests/op/test_kernels.py tests/api/test_deduction.py -m "not workload" \
	tests/cache/test_filesystem.py::test_stamps_are_what_stat_says_of_each_path

test-install:
	$(PYTHON) -m tests.installs wheel

# The oldest and the newest Python, CUDA and torch that are supported. It needs micromamba.
test-matrix:
	$(PYTHON) -m tests.matrix

# With the Python that has torch_npu, which must match the machine's CANN.
test-npu:
	$(PYTHON) -m pip install --quiet --editable . numpy pytest
	$(PYTHON) -m pytest -m npu tests/toolchains/ascend/test_npu.py

lint: .venv/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench.done
	$(BIN)/python -m benchmarks

soak: .venv/demo.done
	$(BIN)/python -m tests.soak $(ROUNDS)

# The tests' own fuzzers and random projects, at length.
fuzz: .venv/test.done
	$(BIN)/python -m tests.test_fuzzing 10000
	$(BIN)/python -m tests.cache.test_random_projects 20
	$(BIN)/python -m tests.torch.extensions.fuzz 500
	$(BIN)/python -m tests.tune.test_planted 200

$(BIN)/python:
	$(PYTHON) -m venv .venv

# NVIDIA's wheels supply whichever of NVRTC, nvcc and the disassemblers the machine lacks.
.venv/%.done: $(CORE) | $(BIN)/python
	$(INSTALL) --editable '.[cuda13,$*]'
	touch $@
