#!/bin/sh
# Checks the CUDA backend on a real GPU. It runs from the bundle that `make bundle` builds.
set -eu

usage() {
  cat >&2 <<'END'
usage: check-gpu PART
  ops [PATTERN]        the op table and the passes, or the table's rows that match, as in 'conv*'
  parity [PATTERN]     training, evaluation and prediction on one rank, beside the CPU
  resume [PATTERN]     exact resume, and checkpoints moving between devices
  ranks [PATTERN]      both of those on two NCCL ranks, which share the card if there is only one
  sanitizer [PATTERN]  compute-sanitizer's memcheck and racecheck, on rows of the op table
  bench [ARGUMENTS]    speed beside PyTorch; the arguments go to bench/compare.py
LOCKSTEP_CUDA_LIBRARIES names a folder to search first, and PYTHON the Python that has PyTorch.
A part fails after CHECK_SECONDS, by default 570.
END
  exit 2
}

fail() {
  echo "check-gpu: $*" >&2
  exit 1
}

# Wheels come before a toolkit, so that Lockstep and PyTorch are timed with the same libraries.
library_folders() {
  echo "${LOCKSTEP_CUDA_LIBRARIES:-}"
  "$python" -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null |
    while read -r site; do printf '%s\n' "$site"/nvidia/*/lib; done
  for toolkit in "${CUDA_HOME:-}" /usr/local/cuda; do
    [ -z "$toolkit" ] || printf '%s\n' "$toolkit/lib64" "$toolkit/lib"
  done
  echo "${LD_LIBRARY_PATH:-}" | tr : '\n'
  PATH=$PATH:/sbin ldconfig -p | sed -n 's|.* => \(.*\)/lib\(cu\|nv\|nccl\)[^/]*$|\1|p'
}

# Lockstep takes one folder, so this fills one with links to each library and to its parts.
gather_libraries() {
  mkdir "$work/cuda"
  library_folders >"$work/folders"
  for name in libcudart.so.13 libnvrtc.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2; do
    found=
    while read -r folder; do
      if [ -n "$folder" ] && [ -e "$folder/$name" ]; then found=$(cd "$folder" && pwd) && break; fi
    done <"$work/folders"
    [ -n "$found" ] || fail "$name is missing; LOCKSTEP_CUDA_LIBRARIES can name its folder"
    echo "$name: $found"
    ln -s "$found/${name%%.*}"*.so.* "$work/cuda"
  done
  export LOCKSTEP_CUDA_LIBRARIES="$work/cuda"
}

count_gpus() {
  if [ -n "${CUDA_VISIBLE_DEVICES:-}" ]; then
    echo "$CUDA_VISIBLE_DEVICES" | awk -F, '{ print NF }'
  else
    nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true
  fi
}

# NCCL refuses two ranks on one card, unless it takes them for two hosts.
share_one_card() {
  cat >"$work/rank" <<'END'
#!/bin/sh
NCCL_HOSTID=rank-${OMPI_COMM_WORLD_RANK:-0} exec "$LOCKSTEP" "$@"
END
  chmod +x "$work/rank"
  export LOCKSTEP_TEST_COMMAND="$work/rank"
  export NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1
}

# A failure counts, and the part goes on.
attempt() {
  "$@" || echo "$* exited with $?" >>"$work/failures"
}

# run_tests PATTERN COMMAND...: CMocka is content when a pattern matches nothing, and this is not.
run_tests() {
  pattern=$1
  shift
  attempt env TMPDIR="$work" CMOCKA_TEST_FILTER="$pattern" "$@" 2>&1 | tee "$work/log"
  grep -q '^\[ RUN ' "$work/log" || echo "no test ran for '$pattern'" >>"$work/failures"
}

# Lockstep checks each call's result itself, and NVIDIA's libraries make calls that may fail.
sanitize() {
  run_tests "$2" "$sanitizer" --tool "$1" --error-exitcode 1 --report-api-errors no "$bin/test_ops"
}

[ $# -gt 0 ] || usage
part=$1
shift
case $part in
ops | parity | resume | ranks | sanitizer) [ $# -le 1 ] || usage ;;
bench) ;;
*) usage ;;
esac

# The script starts again under a time limit, so that a hang still ends with a report.
seconds=${CHECK_SECONDS:-570}
[ -n "${CHECK_IS_TIMED:-}" ] || CHECK_IS_TIMED=1 exec timeout -k 10 "$seconds" sh "$0" "$part" "$@"

root=$(dirname "$(readlink -f "$0")")
bin=$root/bin
[ -x "$bin/lockstep" ] || fail "this runs from the bundle, which \`make bundle\` builds"
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT
trap 'fail "$part was stopped, or ran out of its $seconds seconds; give it less to do"' TERM

echo "$("$bin/lockstep" --version), commit $(cat "$root/VERSION")"
nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader 2>/dev/null ||
  echo "nvidia-smi shows no GPU"
gather_libraries

export LOCKSTEP="$bin/lockstep" LOCKSTEP_TEST_DEVICE=cuda
export LOCKSTEP_TEST_COMMAND="$bin/lockstep" LOCKSTEP_TEST_MPIRUN="$bin/mpirun"
# Everything stays on this host, which may have no ssh.
export NCCL_SOCKET_IFNAME=lo PRTE_MCA_plm_ssh_agent=false
# The tests read the command's output, so NCCL's warnings go to files.
export NCCL_DEBUG="${NCCL_DEBUG:-WARN}" NCCL_DEBUG_FILE="$work/nccl.%p"

case $part in
ops)
  run_tests "${1:-*}" "$bin/test_ops"
  [ $# -gt 0 ] || run_tests '*' "$bin/test_passes"
  ;;
parity | resume)
  run_tests "$part: ${1:-*}" "$bin/test_cuda_parity"
  ;;
ranks)
  if [ "$(count_gpus)" -ge 2 ]; then
    echo "Each rank has its own card."
  else
    echo "The ranks share one card."
    share_one_card
  fi
  run_tests "ranks: ${1:-*}" "$bin/test_cuda_parity"
  ;;
sanitizer)
  sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer) ||
    fail "compute-sanitizer is missing; put it on PATH"
  echo "compute-sanitizer: $sanitizer"
  sanitize memcheck "${1:-*}"
  # racecheck watches only shared memory, so it gets the ops whose kernels use some.
  [ $# -gt 0 ] || set -- '*norm*' '*moments*' '*softmax*' 'cross_entropy*' 'sum*' 'scatter*' 'update*'
  for rows; do sanitize racecheck "$rows"; done
  ;;
bench)
  "$python" -c 'import torch; print("PyTorch", torch.__version__)' ||
    fail "$python has no PyTorch; PYTHON can name one that has"
  [ $# -gt 0 ] || set -- --compiled mlp resnet20 gpt_mini
  attempt "$python" -B "$root/bench/compare.py" gpu-speed "$@"
  ;;
esac

if [ -e "$work/failures" ]; then
  cat "$work"/nccl.* 2>/dev/null || true
  cat "$work/failures" >&2
  fail "$part FAILED"
fi
echo "check-gpu: $part passed"
