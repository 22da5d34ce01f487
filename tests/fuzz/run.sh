#!/bin/sh
# Fuzzes the readers named, or all, for FUZZ_SECONDS each under a memory cap. Needs clang with
# libFuzzer, and the built tests for the seeds. Findings land in build/fuzz/.
set -eu
cd "$(dirname "$0")/../.."
work=$PWD/build/fuzz

.deps/bin/cmake --preset fuzz --log-level=WARNING
.deps/bin/cmake --build "$work" --target fuzz_reader
for test in readers onnx_ops; do
  LOCKSTEP_FUZZ_SEEDS=$work/corpus build/bin/test_$test
done

[ $# -gt 0 ] || set -- npy idx npz safetensors state onnx
for reader; do
  LOCKSTEP_FUZZ_READER=$reader ASAN_OPTIONS=allocator_may_return_null=1 \
    "$work/bin/fuzz_reader" -max_total_time="${FUZZ_SECONDS:-600}" -rss_limit_mb=2048 -timeout=60 \
    -print_final_stats=1 -artifact_prefix="$work/$reader-" "$work/corpus/$reader"
done
