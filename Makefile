# A thin front for the CMake presets. Every target does its own set-up.
PRESET ?= release
PREFIX ?= /usr/local
CMAKE_FLAGS ?=
CMAKE := .deps/bin/cmake

.PHONY: all configure test demo install clean

all: configure
	$(CMAKE) --build --preset $(PRESET) --target lockstep_command fashion_net

test: configure
	$(CMAKE) --build --preset $(PRESET)
	.deps/bin/ctest --preset $(PRESET)

demo: all
	examples/demo.sh

install: all
	$(CMAKE) --install build --prefix "$(PREFIX)"

clean:
	rm -rf build

configure: .deps/installed
	$(CMAKE) --preset $(PRESET) --log-level=WARNING $(CMAKE_FLAGS)

.deps/installed: environment.yml
	tools/make-environment.sh environment.yml .deps
	touch $@
