# Read before each shell example of the manual, in a folder that has the files which the examples
# name.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_rmaps_base_oversubscribe=1
export OMPI_MCA_mpi_yield_when_idle=1 SLURM_JOB_ID=1
PATH=$PWD/build/bin:$PWD/.deps/bin:$PATH

refuse() {
  echo "This block's fence must say 'sh checkout' or 'sh python'; see docs/architecture.md." >&2
  exit 1
}
alias make=refuse pip=refuse python=refuse python3=refuse sudo=refuse

# Named hosts are simulated.
mpirun() {
  if [ "$1" = -H ]; then tests/hosts.sh 2 mpirun "$@"; else command mpirun "$@"; fi
}

# `make test-docs` runs the quick start on the real data.
mkdir -p examples
printf '#!/bin/sh\nmkdir -p "$1"\ncp -R train test "$1"\n' >examples/get-fashion-mnist.sh
chmod +x examples/get-fashion-mnist.sh
