# A thin front for the CMake presets. Every target does its own set-up.
PRESET ?= release
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
CMAKE := .deps/bin/cmake

.PHONY: all configure test demo lint parity bench install clean

all: configure
	$(CMAKE) --build --preset $(PRESET) --target lockstep_command fashion_net

test: configure
	$(CMAKE) --build --preset $(PRESET)
	.deps/bin/ctest --preset $(PRESET)

demo: all
	examples/demo.sh

lint: all .lint/installed
	tools/lint.sh

# WORKLOADS="mlp resnet20" picks some; BENCH_FLAGS goes to bench/compare.py.
parity: all .bench/export/installed
	.bench/export/bin/python bench/compare.py parity $(WORKLOADS) $(BENCH_FLAGS)

bench: all .bench/export/installed .bench/peer/installed
	PEER_PYTHON=.bench/peer/bin/python \
	  .bench/export/bin/python bench/compare.py speed $(WORKLOADS) $(BENCH_FLAGS)

install: all
	$(CMAKE) --install build --prefix "$(PREFIX)"

clean:
	rm -rf build

configure: .deps/installed
	$(CMAKE) --preset $(PRESET) --log-level=WARNING $(CMAKE_FLAGS)

.deps/installed: environment.yml
.lint/installed: .ci/environment.yml
.bench/export/installed: bench/environment.yml
.bench/peer/installed: bench/peer-environment.yml
%/installed:
	tools/make-environment.sh $^ $*
	touch $@
