#!/bin/sh
# carry-libraries.sh DEPS FOLDER LAUNCHER PROGRAM...: copies into FOLDER what the programs load from
# the conda environment DEPS. If that has an mpirun, it comes too, and LAUNCHER, which is built from
# launch/mpirun/, starts it. FOLDER then stands alone, and may be moved.
set -eu
deps=$(realpath "$1") folder=$2 launcher=$3
shift 3
mkdir -p "$folder/lib"

carry_launcher() {
  mkdir -p "$folder/bin" "$folder/libexec" "$folder/lib/pmix" "$folder/share" "$folder/etc"
  cp "$deps/bin/mpirun" "$folder/libexec"
  cp -P "$deps/bin/prte" "$deps/bin/prterun" "$deps/bin/prted" "$folder/bin"
  cp "$deps"/lib/pmix/*.so "$folder/lib/pmix"
  cp -R "$deps/share/openmpi" "$deps/share/pmix" "$deps/share/prte" "$folder/share"
  cp "$deps"/etc/openmpi-mca* "$deps"/etc/pmix-mca* "$deps"/etc/prte* "$folder/etc"
  cp "$launcher" "$folder/bin/mpirun"
}

if [ -e "$deps/bin/mpirun" ]; then
  carry_launcher
  set -- "$@" "$deps/bin/mpirun" "$deps/bin/prte" "$deps"/lib/pmix/*.so
fi

# conda's files seek their libraries by relative paths, so copies work as they are.
linked=$(LD_LIBRARY_PATH=$deps/lib ldd "$@")
if echo "$linked" | grep 'not found' >&2; then exit 1; fi
for name in $(echo "$linked" | awk '$2 == "=>" { print $1 }' | sort -u); do
  [ -e "$deps/lib/$name" ] || continue
  cp -L "$deps/lib/$name" "$folder/lib/$name"
  for_linking=${name%%.so*}.so
  if [ "$for_linking" != "$name" ] && [ -L "$deps/lib/$for_linking" ]; then
    ln -sf "$name" "$folder/lib/$for_linking"
  fi
done
find "$folder/lib" -maxdepth 1 -type f -exec strip --strip-debug {} +
