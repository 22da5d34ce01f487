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
mypy bench tests/peers python/lockstep python/tests tools

# The vector kernels are built once per instruction set, and clang-tidy would check every build.
# It gets the last, which is the widest. One file keeps all, for the other branches of vector.h.
mkdir -p build/lint
python - <<'END'
import json
with open("build/compile_commands.json") as file:
    entries = json.load(file)
kept = {e["output" if e["file"].endswith("/vector/update.c") else "file"]: e for e in entries}
with open("build/lint/compile_commands.json", "w") as file:
    json.dump(list(kept.values()), file)
END

# Without the backend there are no CUDA headers. With it, absent.c borrows a neighbour's flags.
tidy_sources() {
  if grep -q ops/cuda/absent.c build/compile_commands.json; then
    echo "The CUDA backend is not built, so clang-tidy skips it." >&2
    sources '*.c' ':!runtime/cuda' ':!collectives/nccl' ':!ops/cuda' ':!tests/cuda'
    echo ops/cuda/absent.c
  else
    sources '*.c'
  fi
}
tidy_sources | xargs -P "$(nproc)" -n 4 clang-tidy --quiet -p build/lint \
  --extra-arg=-fno-caret-diagnostics
