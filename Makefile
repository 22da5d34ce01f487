# A thin front for the CMake presets. Every target does its own set-up.
# MPI=PREFIX builds in build/site-mpi against the Open MPI there, and not against conda-forge's.
MPI :=
DEPS := $(if $(MPI),.deps-no-mpi,.deps)
PRESET ?= $(if $(MPI),site-mpi,release)
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
PYTHON ?= python3
CMAKE := $(DEPS)/bin/cmake
CONFIGURE = LOCKSTEP_MPI=$(MPI) $(CMAKE) --preset $(PRESET) --log-level=WARNING $(CMAKE_FLAGS)
BUILD = build$(if $(filter-out release,$(PRESET)),/$(PRESET))
CUDA_PURPOSE := run

ifneq ($(words $(CURDIR)),1)
$(error The path "$(CURDIR)" has a space, which conda's pkg-config cannot handle. Move the checkout to a path without one)
endif

.PHONY: all configure configure-cuda cuda test-programs test test-threads test-cuda test-cuda-full test-peers test-python test-docs wheel wheel-environment bundle demo op-reference lint parity bench bench-wide install clean

all: configure
	$(CMAKE) --build --preset $(PRESET) --target lockstep_command fashion_net

test-programs: configure
	$(CMAKE) --build --preset $(PRESET)

test: test-programs
	$(DEPS)/bin/ctest --preset $(PRESET)

test-threads:
	$(MAKE) test PRESET=threads

cuda: configure-cuda
	$(MAKE) all

# The compiler's check runs apart, so that its report of register spills is shown. It takes the
# programs that the other tests leave, and an older build's may no longer compile.
test-cuda:
	$(MAKE) configure-cuda PRESET=sanitize CUDA_PURPOSE=test
	$(CMAKE) --build --preset cuda
	rm -rf build/sanitize/tests/cuda/work/programs
	.deps/bin/ctest --preset cuda
	$(COMPILER_CHECK_VARIABLES) .deps/bin/ctest --preset cuda-spills

test-cuda-full: COMPILER_CHECK_VARIABLES = LOCKSTEP_TEST_LONG=1
test-cuda-full: test-cuda

# The environment may set a timeout so long that the Hugging Face client's poll() overflows.
test-peers test-python: export HF_HUB_ETAG_TIMEOUT = 300

# The comparisons with ONNX's own cases, ONNX Runtime, PyTorch, Paddle and Keras.
test-peers: export PYTHONPATH = bench
test-peers: all .bench/peers/installed .bench/exporters/installed
	.bench/peers/bin/python tests/peers/onnx_nodes.py
	.bench/peers/bin/python tests/peers/models.py
	.bench/peers/bin/python tests/peers/quantize.py
	.bench/peers/bin/python tests/peers/fine_tune.py
	.bench/exporters/bin/python tests/peers/exporters.py paddle
	.bench/exporters/bin/python tests/peers/exporters.py keras

wheel: $(DEPS)/installed
	rm -rf build/dist
	$(PYTHON) -m pip wheel . --no-deps --wheel-dir build/dist \
	  --config-settings build-dir=$(BUILD)/wheel --config-settings cmake.define.LOCKSTEP_MPI=$(MPI)

# The tests use the installed wheel. TensorBoard needs a newer protobuf than it asks for.
wheel-environment: PYTHON = .bench/peers/bin/python
wheel-environment: .bench/peers/installed wheel
	$(PYTHON) -m venv --system-site-packages .bench/wheel
	.bench/wheel/bin/pip install --quiet 'pytest>=8,<10' 'tensorboard==2.22.*' 'protobuf>=6.33.6,<7'
	.bench/wheel/bin/pip install --quiet --force-reinstall --no-deps build/dist/*.whl

test-python: wheel-environment
	.bench/wheel/bin/pytest $(PYTEST_FLAGS)

# The manual's slow examples. They also need git, clang, and Debian's Open MPI.
test-docs:
	$(MAKE) test-python PYTEST_FLAGS="-m checkout --verbose --durations 0 $(PYTEST_FLAGS)"

bundle:
	$(MAKE) configure-cuda PRESET=release
	$(CMAKE) --build --preset bundle
	tools/make-bundle.sh

demo: all
	examples/demo.sh

op-reference: configure
	$(CMAKE) --build --preset $(PRESET) --target op_reference
	$(BUILD)/bin/op_reference --write docs/ops.md

lint: all .lint/installed
	tools/lint.sh

# WORKLOADS="mlp resnet20" picks some; BENCH_FLAGS goes to bench/compare.py.
parity: all .bench/export/installed
	.bench/export/bin/python bench/compare.py parity $(WORKLOADS) $(BENCH_FLAGS)

bench: all .bench/export/installed .bench/peer/installed
	$(CMAKE) --build --preset $(PRESET) --target peak
	PEER_PYTHON=.bench/peer/bin/python \
	  .bench/export/bin/python bench/cpu_speed.py $(WORKLOADS) $(BENCH_FLAGS)

# Likewise, and OPS="add pow" picks some ops.
bench-wide: all .bench/peers/installed
	$(CMAKE) --build --preset $(PRESET) --target peak
	.bench/peers/bin/python bench/cpu_speed.py $(or $(WORKLOADS),wide) $(BENCH_FLAGS)
	.bench/peers/bin/python bench/inference.py $(WORKLOADS)
	.bench/peers/bin/python bench/op_speed.py $(OPS)

install: all
	$(CMAKE) --build --preset $(PRESET) --target lockstep_extras
	$(CMAKE) --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf build

configure: $(DEPS)/installed
	$(CONFIGURE)

# The first pass lists what the machine lacks. An existing .cuda/ is kept up to date.
configure-cuda: $(DEPS)/installed
	$(CONFIGURE) -DLOCKSTEP_CUDA=AUTO
	if [ -s $(BUILD)/cuda-missing-to-$(CUDA_PURPOSE) ] || [ -d .cuda ]; then $(MAKE) .cuda/installed; fi
	$(CONFIGURE) -DLOCKSTEP_CUDA=ON

# Two MPIs would have the same header and library names, so a site's gets an environment with none.
.deps-no-mpi/installed: environment.yml
	mkdir -p build
	grep -v openmpi $< >build/no-mpi-environment.yml
	tools/make-environment.sh build/no-mpi-environment.yml .deps-no-mpi
	touch $@

.deps/installed: environment.yml
.cuda/installed: cuda-environment.yml
.lint/installed: .ci/environment.yml
.bench/export/installed: bench/environment.yml
.bench/peer/installed: bench/peer-environment.yml
.bench/peers/installed: tests/peers/environment.yml
.bench/exporters/installed: tests/peers/exporters-environment.yml
%/installed:
	tools/make-environment.sh $^ $*
	touch $@
