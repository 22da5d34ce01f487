#!/bin/sh
# Uses an installed Lockstep as docs/c-api.md says: builds the examples in each way, and runs them.
# usage: install.sh PREFIX LIBDIR SOURCE CMAKE GENERATOR_PROGRAM PKG_CONFIG CC MPIRUN
set -eu
prefix=$1 lib=$1/$2 source=$3 cmake=$4 ninja=$5 pkg_config=$6 cc=$7 mpirun=$8
examples=$source/examples
strict="-Wall -Wextra -pedantic -Werror"
most_library_kib=$((4 * 1024)) most_install_kib=$((200 * 1024))
[ ! -e "$prefix/bin/lockstep-mpirun" ] || mpirun=$prefix/bin/lockstep-mpirun

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PKG_CONFIG_PATH="$lib/pkgconfig" CUDA_VISIBLE_DEVICES=-1 UCX_MEM_EVENTS=no
# A program that starts MPI itself is to keep off the network, as the library does on one host.
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^tcp,ofi,openib,uct,usnic,smcuda OMPI_MCA_osc=sm
export OMPI_MCA_coll=^ucc,hcoll

fail() {
  echo "$*" >&2
  exit 1
}

# Programs run with nothing on the PATH but what the launcher needs, and so with no Python.
mkdir tools
for tool in dirname readlink ssh; do
  if found=$(command -v $tool); then ln -s "$found" tools/; fi
done
alone() {
  PATH=$work/tools "$@"
}
on_two() {
  echo "$(basename "$1").c" >>"$work/launched"
  alone "$mpirun" -np 2 --allow-run-as-root --oversubscribe --bind-to none "$@" </dev/null
}

# prints PATTERN COMMAND...: the command succeeds, and its whole output matches.
prints() {
  pattern=$1
  shift
  output=$("$@")
  case $output in $pattern) ;; *) fail "'$*' printed '$output', and not '$pattern'" ;; esac
}

# build SOURCE [PACKAGE]
build() {
  $cc -std=c11 $strict -Wno-unused-parameter "$1" -o "$(basename "$1" .c)" \
    $($pkg_config --cflags --libs "${2:-lockstep}") -lm
}

check_contents() {
  others=$( (nm -D --defined-only "$lib/liblockstep.so" && nm -g --defined-only "$lib/liblockstep.a") |
    awk 'NF == 3 && $3 !~ /^(lk_|\.gomp_)/')
  [ -z "$others" ] || fail "these names are exported: $others"

  library_kib=$(du -kL "$lib/liblockstep.so" | cut -f1) install_kib=$(du -sk "$prefix" | cut -f1)
  [ "$library_kib" -le $most_library_kib ] || fail "the library has $library_kib KiB"
  [ "$install_kib" -le $most_install_kib ] || fail "the install has $install_kib KiB"

  ldd "$prefix/bin/lockstep" >loaded
  if grep -i 'libpython\|not found' loaded; then fail "the command must not need these"; fi
  readelf -d "$prefix/bin/lockstep" "$lib/liblockstep.so" | grep PATH |
    cat - loaded "$lib"/pkgconfig/* "$lib"/cmake/Lockstep/* >references
  if grep '/\.deps' references; then fail "the install must not need the checkout"; fi
}

check_ways_to_link() {
  build "$examples/fashion_net.c"
  $cc "$examples/fashion_net.c" -o static \
    $($pkg_config --cflags --libs --static lockstep | sed 's/-llockstep/-l:liblockstep.a/')
  if ldd static | grep liblockstep; then fail "it was not linked statically"; fi
  cat >CMakeLists.txt <<END
cmake_minimum_required(VERSION 3.25)
project(Frontend C)
find_package(Lockstep 0.1 REQUIRED)
foreach(name fashion_net dlpack_tensors two_jobs)
  add_executable(\${name} "$examples/\${name}.c")
  target_link_libraries(\${name} Lockstep::lockstep m)
endforeach()
target_link_libraries(two_jobs Lockstep::mpi)
END
  "$cmake" -G Ninja -B found -DCMAKE_MAKE_PROGRAM="$ninja" -DCMAKE_C_COMPILER="$cc" \
    -DCMAKE_PREFIX_PATH="$prefix" . >/dev/null
  "$ninja" -C found >ninja.log || fail "$(cat ninja.log)"
  ./fashion_net model.onnx
  for program in static found/fashion_net; do
    ./$program other.onnx
    cmp model.onnx other.onnx
  done
}

# IDX files of 40 samples, with any bytes as pixels: images in data/, and rows in train/.
make_data() {
  mkdir data train
  head -c $((40 * 28 * 28)) model.onnx >pixels
  printf '\0\0\10\4\0\0\0\50\0\0\0\1\0\0\0\34\0\0\0\34' | cat - pixels >data/image.idx
  printf '\0\0\10\2\0\0\0\50\0\0\3\20' | cat - pixels >train/x.idx
  printf '\0\0\10\1\0\0\0\50' >data/label.idx
  for _ in 1 2 3 4; do printf '\0\1\2\3\4\5\6\7\10\11' >>data/label.idx; done
  cp data/label.idx train/
}

# The command and the short program each stop and resume, and must give the same file.
check_training() {
  lockstep=$prefix/bin/lockstep
  [ "$(wc -l <"$examples/train_onnx.c")" -lt 40 ] || fail "train_onnx.c has 40 lines or more"
  build "$examples/train_onnx.c"
  on_two "$lockstep" train model.onnx --data data --out by-command --batch 8 --stop-after 3 --quiet
  on_two "$lockstep" resume by-command --quiet
  alone "$lockstep" export by-command -o by-command.onnx
  on_two ./train_onnx model.onnx data by-program early.onnx batch 8 stop-after 2
  on_two ./train_onnx model.onnx data by-program by-program.onnx batch 8
  cmp by-command.onnx by-program.onnx
  if cmp -s early.onnx by-program.onnx; then fail "the second launch did not train"; fi
}

check_cpp() {
  for header in "$prefix"/include/lockstep/*.h; do
    echo "#include <lockstep/$(basename "$header")>" >"$(basename "$header" .h).cpp"
  done
  echo 'static_assert(LK_SHAPE(LK_UNKNOWN, sizeof(int32_t)).dims[1] == 4, "");' >>types.cpp
  c++ -std=c++11 $strict -fsyntax-only $($pkg_config --cflags lockstep-mpi) ./*.cpp
  c++ -std=c++14 $strict "$examples/score.cpp" -o score $($pkg_config --cflags --libs lockstep)
  prints '40 samples, loss [0-9].*' on_two ./score by-program data
}

check_two_jobs() {
  build "$examples/two_jobs.c" lockstep-mpi
  prints 'half?: loss *half?: loss *' on_two found/two_jobs model.onnx data
  grep -q '"step": *1,.*"lr": *0.001,' half0/metrics.jsonl
  grep -q '"step": *1,.*"lr": *0.01,' half1/metrics.jsonl
  if cmp -s half[01]/checkpoints/*/model.safetensors; then fail "the halves trained alike"; fi
}

check_other_examples() {
  for name in own_batches own_op own_autograd dlpack_tensors; do build "$examples/$name.c"; done
  prints 'step 300, loss 0.0*' on_two ./own_batches fed
  prints 'weight: 2.00 -3.00' on_two ./dlpack_tensors
  prints "the exported model's loss is 0.00*" on_two ./own_op snake.onnx
  alone ./own_autograd alone-store >/dev/null
  on_two ./own_autograd store >/dev/null
  prints 'step 80, loss 0.00*' on_two ./own_autograd store
  prints "$output" alone ./own_autograd alone-store
}

# Each block of C in the manual is a program, or else lines of an example that has run here.
check_manual() {
  awk '/^```/ { file = $0 == "```c" ? "manual" ++count ".c" : ""; next } file { print >file }' \
    "$source/README.md" "$source"/docs/*.md
  all_examples=$(cd "$examples" && cat $(ls | grep -Fxf "$work/launched") | tr -d ' \n')
  for block in manual*.c; do
    if grep -q 'int main' $block; then
      build $block
      on_two "./${block%.c}"
      [ -d run/checkpoints/step-00000006 ] || fail "$block did not train"
    else
      case $all_examples in *"$(tr -d ' \n' <$block)"*) ;; *) fail "no example has: $(cat $block)" ;; esac
    fi
  done
}

offer() {
  PATH=$prefix/bin:$PATH bash -c '. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
    _lockstep lockstep; echo "${COMPREPLY[*]}"' "$prefix/share/bash-completion/completions/lockstep" lockstep "$@"
}

check_shell_help() {
  grep -q 'checkpoint\\-every' "$prefix/share/man/man1/lockstep.1"
  prints train offer tr
  prints --checkpoint-every offer train --checkp
  prints "adam adamw" offer train --optimizer ad
}

check_contents
check_ways_to_link
make_data
check_training
check_cpp
check_two_jobs
check_other_examples
check_manual
check_shell_help
