#!/bin/sh
# Runs the linters on all code. Use `make lint`, which installs them and builds first.
set -eu
PATH=$PWD/.lint/bin:$PATH
sources() {
  git ls-files --cached --others --exclude-standard "$@"
}

sources '*.c' '*.h' '*.cuh' | xargs clang-format --dry-run --Werror
ruff format --check
ruff check
mypy bench
sources '*.c' | xargs -P "$(nproc)" -n 4 clang-tidy --quiet -p build \
  --extra-arg=-fno-caret-diagnostics
