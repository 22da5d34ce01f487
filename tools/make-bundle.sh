#!/bin/sh
# Packs the release build for a GPU node that has no network and no MPI. Use `make bundle`.
set -eu
bundle=build/lockstep-bundle
most_bytes=$((60 * 1024 * 1024))
rm -rf $bundle $bundle.tar $bundle.tar.xz
mkdir -p $bundle/bench

cp LICENSE $bundle
cp tools/check-gpu.sh $bundle/check-gpu
cp bench/*.py $bundle/bench
git describe --always --dirty >$bundle/VERSION 2>/dev/null || echo unknown >$bundle/VERSION

# glibc's libraries belong with the node's loader, and NVIDIA's are never linked.
programs="lockstep test_ops test_passes test_cuda_parity"
tools/carry-libraries.sh .deps $bundle build/libexec/mpirun $(printf 'build/bin/%s ' $programs)
cp -L build/lib/liblockstep.so.0 $bundle/lib

# conda's files already seek their libraries by relative paths. Ours must too: LD_LIBRARY_PATH would
# force these libraries on PyTorch.
for name in $programs; do cp "build/bin/$name" $bundle/bin; done
for file in $(printf 'bin/%s ' $programs) lib/liblockstep.so.0; do
  echo "file(RPATH_SET FILE $bundle/$file NEW_RPATH \$ORIGIN/../lib)"
done >build/relocate.cmake
.deps/bin/cmake -P build/relocate.cmake >/dev/null

tar -C build --owner=0 --group=0 -cf $bundle.tar lockstep-bundle
xz --threads=0 --x86 --lzma2 $bundle.tar
rm -r $bundle
bytes=$(wc -c <$bundle.tar.xz)
echo "$bundle.tar.xz: $((bytes / 1024 / 1024)) MiB"
if [ "$bytes" -ge $most_bytes ]; then
  echo "The bundle must stay under 60 MiB." >&2
  exit 1
fi
