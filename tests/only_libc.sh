#!/bin/sh
# only_libc.sh PREFIX FASHION_NET: trains, resumes and exports on two ranks, in a root folder that
# has the install and the C library, and no shell, Python or /etc. It needs root, or a kernel that
# gives users namespaces; otherwise the exit status is 77.
set -eu
prefix=$1 fashion_net=$2
PATH=$PATH:/usr/sbin:/sbin

skip() {
  echo "skipped: $1" >&2
  exit 77
}

if [ $# = 2 ]; then
  [ -e "$prefix/bin/lockstep-mpirun" ] || skip "this install uses the machine's MPI"
  apart="unshare --map-root-user --mount --net --pid --fork --kill-child --mount-proc"
  $apart true || skip "the kernel refuses namespaces"
  command -v ip >/dev/null || skip "there is no ip, from iproute2"
  root=$(mktemp -d)
  trap 'rmdir "$root"' EXIT
  $apart "$0" "$prefix" "$fashion_net" "$root"
  exit
fi

root=$3
ip link set lo up
mount -t tmpfs tmpfs "$root"
cd "$root"
mkdir -p lockstep proc sys tmp dev/shm data
mount --bind "$prefix" lockstep
mount -t proc proc proc
mount --rbind /sys sys
touch dev/null
mount --bind /dev/null dev/null

# The loader, and glibc's own libraries.
of_libc='/[^ ]*/(ld-[^/ ]*|lib(c|m|dl|rt|pthread|util)\.so[.0-9]*) '
cp --dereference --parents $(ldd "$prefix/bin/lockstep" | grep -Eo "$of_libc") .

"$fashion_net" model.onnx
printf '\0\0\10\3\0\0\0\4\0\0\0\34\0\0\0\34' >data/image.idx
head -c $((4 * 28 * 28)) model.onnx >>data/image.idx
printf '\0\0\10\1\0\0\0\4\0\1\2\3' >data/label.idx

inside() {
  env -i HOME=/ PATH=/lockstep/bin "$(command -v chroot)" . "$@" </dev/null
}
on_two() {
  inside lockstep-mpirun -np 2 --allow-run-as-root --oversubscribe lockstep "$@"
}
train="train model.onnx --data data --batch 2 --steps 4"
on_two $train --out whole
on_two $train --out resumed --stop-after 2
on_two resume resumed >output
grep 'resuming after step 2 with 2 x 1 replica' output
inside lockstep export whole -o whole.onnx
inside lockstep export resumed -o resumed.onnx
cmp whole.onnx resumed.onnx
