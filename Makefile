# docs/internals/development.md describes these targets.

PYTHON ?= python3
# With VENV empty, PYTHON is used as it is and no Python package is installed.
VENV ?= .venv
# If this is not empty, the checks compile files in groups. That is quicker for a first build, and slower after an edit.
UNITY ?=
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Other versions format and warn differently.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-22
export PYTHON CLANG_FORMAT CLANG_TIDY

ifeq ($(VENV),)
  python := $(PYTHON)
else
  python := $(abspath $(VENV))/bin/python
  export PATH := $(abspath $(VENV))/bin:$(PATH)
  export CMAKE_GENERATOR ?= Ninja
  environment = $(VENV)/.has-$(1)
endif
# Without bytecode, each process compiles torch anew. It goes where it clutters neither the sources nor the environment.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX ?= $(CURDIR)/build/bytecode
with_python = -DFOVEAL_PYTHON=ON -DPython_EXECUTABLE=$$(command -v $(python))
ifeq ($(UNITY),)
  native := -DFOVEAL_PRECOMPILE_HEADERS=ON -DFOVEAL_UNITY_GROUPS=
else
  groups := $(CURDIR)/build/unity-groups
  # One build must take each of the library's files on its own, or a missing #include would go unseen.
  native := -DFOVEAL_PRECOMPILE_HEADERS=tests
  native_tests := -DFOVEAL_UNITY_GROUPS=$(groups) '-DFOVEAL_UNITY_TARGETS=foveal_tests;metal_host_tests'
endif
quickly := -DFOVEAL_PRECOMPILE_HEADERS=ON -DFOVEAL_UNITY_GROUPS=$(groups)
in_place := PYTHONPATH=$(CURDIR)/python $(python)
# Tests share the cores, so idle OpenMP threads must not spin.
sharing := OMP_WAIT_POLICY=passive
ctest := $(sharing) ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
pytest := $(sharing) $(in_place) -m pytest -q -n $(JOBS) --maxprocesses 12 --dist worksteal
# These tests compile kernels and run none.
compile_only := tests/backends/test_cuda_compile.py
cpp_files = $(wildcard $(shell git ls-files -co --exclude-standard '*.cpp' '*.h' '*.cu' '*.cuh' 'src/backends/metal/*.metal'))
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: build build-tests test test-cpp test-sanitize test-neon test-python test-package lint format demo bench clean
.PHONY: environment test-environment test-compile lint-python lint-cpp check-macos finetune engine sweep-transformers
.PHONY: test-vllm unity-groups build-sanitize build-neon build-macos build-macos-parts
.NOTPARALLEL:
.SECONDARY:

build: environment
	cmake -S . -B build/native $(native) $(with_python)
	cmake --build build/native --target _core

environment: $(call environment,build)
	@scripts/require build

$(VENV)/pyvenv.cfg:
	@scripts/require build venv
	$(PYTHON) -m venv $(VENV)

# The dependencies of one extra. foveal itself is not installed: it is built in place.
$(VENV)/.has-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(python) -m pip install --quiet 'pip>=26.3'
	$(python) -m pip install --progress-bar off --no-compile --only-deps '.[$*]'
	touch $@

demo: build $(call environment,demo)
	$(in_place) examples/demo.py $(ARGS)

finetune: build $(call environment,finetune)
	$(in_place) examples/finetune.py $(ARGS)

engine: build $(call environment,transformers)
	$(in_place) examples/engine.py $(ARGS)

# Not part of `test`: it builds several hundred models.
sweep-transformers: build $(call environment,demo)
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/tests $(python) -m architectures $(ARGS)

bench: build $(call environment,bench)
	$(in_place) -m bench $(ARGS)

# pip keeps one core busy at most, so it goes beside the compilers.
test: environment
	scripts/together test-environment test-cpp
	$(MAKE) test-python

test-environment: $(call environment,test) $(if $(VENV),build/metal-cpp)

build-tests: build $(groups)
	@scripts/require gtest simulator
	cmake build/native -DFOVEAL_TESTS=ON $(native_tests)
	cmake --build build/native

test-cpp: build-tests
	$(ctest) build/native

# Tools cannot read another compiler's precompiled headers, so they get a configuration without, which is not built.
list_compilations = cmake -S . -B build/lint $(with_python) -DFOVEAL_TESTS=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON

unity-groups: $(groups)

ifneq ($(UNITY),)
$(groups): $(cpp_files) | environment
	@scripts/require git gtest
	$(list_compilations)
	$(python) scripts/unity_groups.py build/lint $(JOBS) >$@.new
	mv $@.new $@
endif

build-sanitize: $(call environment,build) $(groups)
	@scripts/require build gtest simulator
	cmake -S . -B build/sanitize $(quickly) -DFOVEAL_TESTS=ON -DFOVEAL_SANITIZE=ON -DCMAKE_CXX_FLAGS_RELEASE='-Og -g1'
	cmake --build build/sanitize

test-sanitize: build-sanitize
	$(ctest) build/sanitize

ifeq ($(shell uname -sm),Linux x86_64)
build-neon: $(call environment,build) $(groups)
	@scripts/require neon
	cmake -S . -B build/aarch64 $(quickly) -DFOVEAL_TESTS=ON --toolchain $(CURDIR)/cmake/aarch64-linux-gnu.cmake
	cmake --build build/aarch64

test-neon: build-neon
	$(ctest) build/aarch64
else
build-neon test-neon:
	@echo "Skipped: NEON is emulated only on x86-64 Linux. On Arm, test-cpp runs it."
endif

# Apple's metal-cpp, which tests/backends/test_declarations.py reads. MLX's wheel for macOS has it.
build/metal-cpp: $(VENV)/pyvenv.cfg
	rm -rf $@ $@.new
	$(python) -m pip install --quiet --no-deps --no-compile --only-binary :all: --platform macosx_14_0_arm64 \
	  --target $@.new 'mlx-metal~=0.32.5'
	rm -rf $@.new/mlx/lib
	mv $@.new $@

test-python: build test-environment
	@scripts/require simulator
	$(pytest) --ignore $(compile_only) $(ARGS)

test-compile: build test-environment
	$(pytest) $(compile_only) $(ARGS)

# vLLM asks for one release of torch and gigabytes of kernels, so it goes beside the environment, without those.
build/vllm: tests/harness/vllm/requirements.txt $(call environment,build)
	rm -rf $@ $@.new
	$(python) -m pip install --quiet --no-deps --no-compile --target $@.new --requirement $<
	mv $@.new $@

# The tests share one import of vLLM, so they run in one process.
test-vllm: build test-environment $(if $(VENV),build/vllm)
	$(sharing) PYTHONPATH=$(CURDIR)/python:$(CURDIR)/build/vllm $(python) -m pytest -q tests/integrations/vllm $(ARGS)

# These builds show that the packages are whole, which they do unoptimised too.
test-package: export CMAKE_ARGS := $(quickly) -DCMAKE_CXX_FLAGS_RELEASE=-O0
test-package: build $(call environment,test) $(groups)
	tests/package/check-cmake build/native $(ARGS)
ifeq ($(VENV),)
	@echo "Skipped: installing the Python package needs a package index, and VENV is empty."
else
	tests/package/check-python $(python)
endif

# The files that macOS compiles otherwise than Linux does.
macos_files = $(shell git grep -l __APPLE__ 'src/*.cpp') \
  $(addprefix src/backends/cpu/,threads/team_dispatch.cpp isa/isa.cpp simd/neon.cpp simd/neon_dot.cpp)

build-macos-parts: $(call environment,cross)
	@mkdir -p build
	for file in $(macos_files); do \
	  $(python) -m ziglang c++ -target aarch64-macos.14.0 -std=c++20 -O0 -g0 -fno-sanitize=undefined -DFOVEAL_CPU_NEON \
	    -Iinclude -Isrc -c $$file -o build/macos-part.o || exit; \
	done

build-macos: $(call environment,build) $(call environment,cross) $(groups)
	cmake -S . -B build/macos --toolchain $(CURDIR)/cmake/arm64-macos-zig.cmake '-DZIG=$(python);-m;ziglang' \
	  -DFOVEAL_UNITY_GROUPS=$(groups) -DCMAKE_CXX_FLAGS_RELEASE='-O0 -g0 -fno-sanitize=undefined'
	cmake --build build/macos

# zig first builds its own libc++, which takes minutes.
check-macos: build-macos
	$(python) -m ziglang c++ -target aarch64-macos.14.0 -std=c++20 -Iinclude examples/cpp/causal_attention.cpp \
	  build/macos/libfoveal.a -o build/macos/causal_attention

lint: lint-python lint-cpp

lint-python: $(call environment,test) $(call environment,lint)
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy

lint-cpp: environment $(groups)
	@scripts/require git gtest lint
	@echo $(CLANG_FORMAT); $(CLANG_FORMAT) --dry-run --Werror $(cpp_files)
	$(list_compilations)
	$(python) scripts/tidy.py build/lint $(JOBS) $(groups)

format: $(call environment,lint)
	@scripts/require git lint
	$(python) -m ruff check --select I --fix
	$(python) -m ruff format
	@$(CLANG_FORMAT) -i $(cpp_files)

clean:
	rm -rf build python/foveal/*.so
