#!/bin/sh
# Builds an example against an installed Lockstep in each way that the docs name.
# usage: install.sh PREFIX LIBDIR SOURCE CMAKE GENERATOR_PROGRAM PKG_CONFIG CC
set -eu
prefix=$1 lib=$1/$2 example=$3/examples/fashion_net.c cmake=$4 ninja=$5 pkg_config=$6 cc=$7
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PKG_CONFIG_PATH="$lib/pkgconfig"

others=$( (nm -D --defined-only "$lib/liblockstep.so" && nm -g --defined-only "$lib/liblockstep.a") |
  awk 'NF == 3 && $3 !~ /^(lk_|\.gomp_)/')
[ -z "$others" ] || { echo "these names are exported: $others" && exit 1; }

$cc "$example" -o shared $($pkg_config --cflags --libs lockstep) -lm
$cc "$example" -o static $($pkg_config --cflags --libs --static lockstep | sed 's/-llockstep/-l:liblockstep.a/')
if ldd static | grep liblockstep; then exit 1; fi
cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.25)
project(Frontend C)
find_package(Lockstep 0.1 REQUIRED)
add_executable(found "$example")
target_link_libraries(found Lockstep::lockstep m)
END
"$cmake" -G Ninja -DCMAKE_MAKE_PROGRAM="$ninja" -DCMAKE_C_COMPILER="$cc" -DCMAKE_PREFIX_PATH="$prefix" . >/dev/null
"$ninja" >/dev/null
for program in shared static found; do
  ./$program $program.onnx
  cmp shared.onnx $program.onnx
done

grep -q 'checkpoint\\-every' "$prefix/share/man/man1/lockstep.1"
offer() {
  PATH=$prefix/bin:$PATH bash -c '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
    _lockstep lockstep; echo "${COMPREPLY[*]}"' "$prefix/share/bash-completion/completions/lockstep" lockstep "$@"
}
[ "$(offer tr)" = train ]
[ "$(offer train --checkp)" = --checkpoint-every ]
[ "$(offer train --optimizer ad)" = "adam adamw" ]
