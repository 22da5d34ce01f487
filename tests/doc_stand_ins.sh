# Read before each shell example of the manual, in a folder that has the files which the examples
# name. It stands in for what a test cannot have. $SOURCE is the checkout.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_rmaps_base_oversubscribe=1
export OMPI_MCA_mpi_yield_when_idle=1 SLURM_JOB_ID=1
PATH=$PWD/build/bin:$PWD/.deps/bin:$PATH

# The target must exist, and is not built.
make() {
  MAKEFLAGS= command make --no-print-directory -C "$SOURCE" --dry-run "$@" >/dev/null
}

# The script must exist. `make test-peers` and `make bench` run those.
python() {
  test -f "$SOURCE/$1"
}

# Nothing is installed.
alias sudo=: apt-get=: pip=:

# Named hosts become two ranks on this one.
mpirun() {
  if [ "$1" = -H ]; then
    shift 2
    set -- -np 2 "$@"
  fi
  command mpirun "$@"
}

# There is no bundle, so its script must only know the part.
tar() {
  mkdir lockstep-bundle
  printf '#!/bin/sh\ngrep -Eq "^ *([a-z]+ [|] )*$1( [|] [a-z]+)*[)]" "$SOURCE/tools/check-gpu.sh"\n' \
    >lockstep-bundle/check-gpu
  chmod +x lockstep-bundle/check-gpu
}

mkdir -p examples
printf '#!/bin/sh\nmkdir -p "$1"\ncp -R train test "$1"\n' >examples/get-fashion-mnist.sh
chmod +x examples/get-fashion-mnist.sh
