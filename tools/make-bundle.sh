#!/bin/sh
# Packs the release build for a GPU node that has no network and no MPI. Use `make bundle`.
set -eu
bundle=build/lockstep-bundle
most_bytes=$((60 * 1024 * 1024))
rm -rf $bundle $bundle.tar $bundle.tar.xz
mkdir -p $bundle/bin $bundle/libexec $bundle/lib/pmix $bundle/share $bundle/etc $bundle/bench

cp LICENSE $bundle
cp tools/check-gpu.sh $bundle/check-gpu
cp bench/*.py $bundle/bench
git describe --always --dirty >$bundle/VERSION 2>/dev/null || echo unknown >$bundle/VERSION

# Open MPI has the folder where it was installed compiled in, so a script tells it the new one.
cp .deps/bin/mpirun $bundle/libexec
cp -P .deps/bin/prte .deps/bin/prterun .deps/bin/prted $bundle/bin
cp .deps/lib/pmix/*.so $bundle/lib/pmix
cp -R .deps/share/openmpi .deps/share/pmix .deps/share/prte $bundle/share
cp .deps/etc/openmpi-mca* .deps/etc/pmix-mca* .deps/etc/prte* $bundle/etc
cat >$bundle/bin/mpirun <<'END'
#!/bin/sh
root=$(dirname "$(dirname "$(readlink -f "$0")")")
export OPAL_PREFIX="$root" PRTE_PREFIX="$root" PMIX_PREFIX="$root"
exec "$root/libexec/mpirun" "$@"
END
chmod +x $bundle/bin/mpirun

# Every library but glibc's, which belong with the node's loader. NVIDIA's are never linked.
programs="lockstep test_ops test_passes test_cuda_parity"
linked=$(cd build/bin && ldd $programs ../../.deps/bin/mpirun ../../.deps/bin/prte ../../.deps/lib/pmix/*.so)
if echo "$linked" | grep 'not found' >&2; then exit 1; fi
echo "$linked" |
  awk '$2 == "=>" && $1 !~ /^lib(c|m|mvec|dl|rt|util|resolv|pthread)\.so/ && !seen[$1]++ { print $1, $3 }' |
  while read -r name path; do cp -L "$path" "$bundle/lib/$name"; done
strip --strip-debug $bundle/lib/*.so*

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
