#!/bin/sh
# hosts.sh COUNT COMMAND...: runs a command on the first host of a simulated cluster.
#
# The hosts host1 to hostCOUNT are network namespaces with host names of their own, and mpirun
# reaches them as it would over ssh. host1 holds the bridge `switch` that joins them. Host N's link
# is `portN` there, and `eth0` under `ip netns exec hostN`. The cluster has its own processes,
# /dev/shm and /run, and no way out; it ends with the command. It needs root, or a kernel that gives
# users namespaces. Where it cannot be made, the exit status is 77.
set -eu
PATH=$PATH:/usr/sbin:/sbin

skip() {
  echo "skipped: $1" >&2
  exit 77
}

make_first_host() {
  mount -t tmpfs tmpfs /run &&
    mount -t tmpfs tmpfs /dev/shm &&
    hostname host1 &&
    ip link set lo up &&
    ip link add switch address 02:00:00:00:00:01 type bridge &&
    ip address add 10.77.0.1/24 dev switch &&
    ip link set switch up &&
    printf '127.0.0.1 localhost\n10.77.0.1 host1\n' >/run/hosts &&
    mount --bind /run/hosts /etc/hosts
}

make_host() {
  ip netns add "host$1" &&
    ip link add "port$1" type veth peer name eth0 netns "host$1" &&
    ip link set "port$1" master switch up &&
    ip netns exec "host$1" sh -ec "ip address add 10.77.0.$1/24 dev eth0
      ip link set eth0 up
      ip link set lo up" &&
    echo "10.77.0.$1 host$1" >>/run/hosts
}

case ${1:-} in
--on) # mpirun's stand-in for ssh.
  host=$2
  shift 2
  exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
  ;;
--inside)
  count=$2
  shift 2
  make_first_host || skip "cannot make a bridge"
  for number in $(seq 2 "$count"); do
    make_host "$number" || skip "cannot make a host"
  done
  mkdir /run/mpi
  export PRTE_MCA_plm=ssh PRTE_MCA_plm_ssh_agent="$0 --on" PRTE_MCA_plm_ssh_no_tree_spawn=1
  export PRTE_MCA_prte_tmpdir_base=/run/mpi
  # The same under Open MPI 4's names.
  export OMPI_MCA_plm_rsh_agent="$0 --on" OMPI_MCA_plm_rsh_no_tree_spawn=1
  export OMPI_MCA_orte_tmpdir_base=/run/mpi
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  # Other transports would find that the hosts are one machine, and go round the network.
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^ofi,openib,uct,usnic,smcuda
  export OMPI_MCA_coll=^ucc,hcoll OMPI_MCA_osc=sm
  # The hosts share the machine's cores, which MPI cannot know.
  export OMPI_MCA_mpi_yield_when_idle=1
  export LOCKSTEP_SIMULATED_HOSTS="$count"
  # This shell stays, as the first process, to collect orphans.
  "$@"
  ;;
[1-9]*)
  command -v ip >/dev/null || skip "there is no ip, from iproute2"
  apart="unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc"
  $apart true 2>/dev/null || apart="$apart --map-root-user"
  $apart true || skip "the kernel refuses namespaces"
  exec $apart "$(realpath "$0")" --inside "$@"
  ;;
*)
  echo "usage: hosts.sh COUNT COMMAND..." >&2
  exit 2
  ;;
esac
