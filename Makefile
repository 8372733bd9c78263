# Shortcuts around the CMake presets. On Debian and Ubuntu each target installs what it is missing.

BUILD_PACKAGES := ca-certificates cmake g++ libcli11-dev libfmt-dev libhwloc-dev ninja-build nlohmann-json3-dev pkg-config
TEST_PACKAGES := ccache git libboost-context-dev libgmock-dev libgtest-dev libsimde-dev llvm-19 python3-dev \
	python3-venv qemu-user time
ARM_PACKAGES := g++-aarch64-linux-gnu googletest
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
BIN := .venv/bin
TOOLKIT := $(CURDIR)/.venv/cuda/nvidia/cu13
# make build CUDA=90a, or CUDA=all, adds the CUDA back end for those GPUs.
CUDA_ARCHITECTURES = $(if $(filter all,$(CUDA)),-UMOEQ_CUDA_ARCHITECTURES,'-DMOEQ_CUDA_ARCHITECTURES=$(CUDA)')
CONFIGURE_FLAGS = $(if $(CUDA),-DMOEQ_CUDA=ON $(CUDA_ARCHITECTURES)) $(CMAKE_FLAGS)
# clang-tidy brings no omp.h, and GCC's uses a form of an attribute that it does not know.
GCC_OPENMP_HEADER = --extra-arg=-idirafter$(shell g++ -print-file-name=include) '--extra-arg=-D__malloc__(...)='
CUDA_HEADERS = $(addprefix --extra-arg=-isystem,$(TOOLKIT)/include $(TOOLKIT)/include/cccl \
	$(wildcard $(CURDIR)/.venv/lib/*/site-packages/cutlass_library/source/include))
# Python is not linked with either.
SANITIZER_LIBRARIES = $(foreach name,libasan.so libstdc++.so,$(shell $(CXX) -print-file-name=$(name)))
C_FILES = $(shell find bench cli examples include integrations python src tests -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu')
METAL_FILES = $(wildcard src/metal/kernels/*.metal src/metal/apple/*.mm)
ARM_FILES = $(wildcard src/cpu/paths/neon*.cpp)

.PHONY: build ggml-plugin demo deps packages venv nvcc dev test test-emulated test-arm sanitize fuzz lint format bench gpu-check gpu-kit metal-check clean

build: deps
	cmake --preset release $(CONFIGURE_FLAGS)
	cmake --build --preset release -j $(JOBS)

# make ggml-plugin LLAMA_CPP=path/to/llama.cpp, for one that the plug-in turns away.
ggml-plugin: CONFIGURE_FLAGS += -DMOEQ_GGML_PLUGIN=ON "-DMOEQ_LLAMA_CPP=$(LLAMA_CPP)"
ggml-plugin: build

demo: build
	build/release/moeq verify
	build/release/moeq bench

deps:
	@scripts/install-packages.sh $(BUILD_PACKAGES)

packages:
	@scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES) $(ARM_PACKAGES)

venv: .venv/installed
	@scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)

.venv/installed: requirements-dev.txt
	@scripts/install-packages.sh $(BUILD_PACKAGES) $(TEST_PACKAGES)
	python3 -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --no-deps nvidia-cutlass==4.2.0.0  # only for its headers
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/quantizers auto-round==0.16.1 gptqmodel==7.7.0  # where PEFT cannot see them
	touch $@

# For machines with no CUDA toolkit. It is pinned, since registers and spills change between versions.
nvcc: .venv/cuda

.venv/cuda: | venv
	$(BIN)/pip install --quiet --no-warn-conflicts --target $@ 'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.2'
	ln -s libcudart.so.13 $(TOOLKIT)/lib/libcudart.so  # CMake and nvcc look for these two
	ln -s lib $(TOOLKIT)/lib64

# The kernels take minutes to compile. With these, the test that builds a wheel reuses them.
dev test test-emulated test-arm lint: export CMAKE_CXX_COMPILER_LAUNCHER := ccache
dev test test-emulated: export CCACHE_BASEDIR := $(CURDIR)
test: export CMAKE_ARGS := $(CMAKE_FLAGS)

dev: venv
	cmake --preset dev $(CONFIGURE_FLAGS)
	cmake --build --preset dev -j $(JOBS)

# Tests run side by side, so their idle threads must not spin.
test: dev
	build/dev/moeq verify
	build/dev/moeq bench --tokens 1,64
	ctest --preset dev -j $(JOBS) --no-tests=error
	OMP_WAIT_POLICY=passive PYTHONPATH=$(CURDIR)/build/dev/python $(BIN)/pytest -n 2 --dist loadfile $(PYTEST_FLAGS)

test-emulated: venv
	cmake --preset emulated $(CONFIGURE_FLAGS)
	cmake --build --preset dev -j $(JOBS)
	ctest --preset dev -j $(JOBS) --no-tests=error -L 'emulated|races'
	PYTHONPATH=$(CURDIR)/build/dev/python $(BIN)/pytest tests/python/test_metal.py
	LD_LIBRARY_PATH=$(CURDIR)/build/dev/tests/cuda LD_PRELOAD='$(SANITIZER_LIBRARIES)' ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=$(CURDIR)/build/dev/python:tests/cuda $(BIN)/pytest -p emulated_torch tests/cuda

test-arm: packages
	cmake --preset aarch64 $(CMAKE_FLAGS)
	cmake --build --preset aarch64 -j $(JOBS)
	ctest --preset aarch64 -j $(JOBS) --no-tests=error

sanitize: venv
	cmake --preset sanitize $(CMAKE_FLAGS)
	cmake --build --preset sanitize -j $(JOBS)
	ctest --preset sanitize -j $(JOBS) --no-tests=error $(CTEST_FLAGS)

# Each reader for this many seconds. What it finds is left in build/fuzz/found.
FUZZ_SECONDS ?= 900
FUZZ_READERS ?= gguf safetensors config npy
fuzz: venv
	@scripts/install-packages.sh clang-19 libclang-rt-19-dev libomp-19-dev
	cmake --preset fuzz $(CMAKE_FLAGS)
	cmake --build --preset fuzz -j $(JOBS)
	mkdir -p build/fuzz/found $(addprefix build/fuzz/corpus/,$(FUZZ_READERS))
	printf '%s\n' $(FUZZ_READERS) | xargs -P $(JOBS) -I {} build/fuzz/tests/fuzz/fuzz_{} -max_total_time=$(FUZZ_SECONDS) \
		-timeout=5 -malloc_limit_mb=200 -max_len=8192 -artifact_prefix=build/fuzz/found/{}- build/fuzz/corpus/{} \
		tests/fuzz/corpus/{}

# Kernels are linted as the emulation compiles them, as C++.
lint: venv nvcc
	@scripts/install-packages.sh $(ARM_PACKAGES)
	@$(BIN)/clang-format --dry-run -Werror $(C_FILES) $(METAL_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cmake --preset emulated -B build/lint -DMOEQ_TEST_RACES=OFF $(CMAKE_FLAGS)  # which would lint the library twice
	cmake --build build/lint --target moeq_metal_source
	printf '%s\n' $(filter-out bench/% $(ARM_FILES),$(filter %.c %.cpp %.cu,$(C_FILES))) | \
		xargs -P $(JOBS) -n 1 $(BIN)/clang-tidy --quiet -p build/lint $(GCC_OPENMP_HEADER) $(CUDA_HEADERS)
	printf '%s\n' $(ARM_FILES) src/cpu/features.cpp | xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {} -- -std=c++20 \
		-Iinclude -Isrc --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm
	printf '%s\n' $(filter bench/%,$(C_FILES)) | xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {} -- -std=c++20 \
		$(addprefix -isystem build/llama-cpp-python/vendor/llama.cpp/,include ggml/include)

format: venv
	@$(BIN)/clang-format -i $(C_FILES) $(METAL_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# make bench PEERS='--ik SOURCE BUILD --ggml SOURCE BUILD'
bench: build venv
	$(BIN)/python bench/compare.py $(PEERS)

# make gpu-check PEERS='--ggml SOURCE BUILD'
gpu-check:
	scripts/gpu-check.sh $(PEERS)

# The libraries that gpu-check needs, to take to a Debian or Ubuntu machine with no network and this Python.
KIT_PYTHON ?= 3.12
KIT_PACKAGES = libcli11-dev libfmt-dev libgmock-dev libgtest-dev nlohmann-json3-dev
gpu-kit: venv
	rm -rf gpu-kit && mkdir gpu-kit
	dpkg -L $(KIT_PACKAGES) $$(dpkg-query -Wf '$${Depends}' libfmt-dev | cut -d' ' -f1) | grep -E '^/usr/(include|lib|share/cmake)/' | \
		cut -c2- | tar -C / --no-recursion -cT - | tar -xC gpu-kit
	$(BIN)/pip install --quiet --no-compile --target gpu-kit/python --python-version $(KIT_PYTHON) --only-binary :all: \
		--no-deps iniconfig ml_dtypes packaging pluggy pygments pytest

metal-check:
	scripts/metal-check.sh

clean:
	rm -rf build dist gpu-kit
