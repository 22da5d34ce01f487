#!/bin/sh
# make-environment.sh FILE FOLDER: installs a conda environment file into a folder, with no root.
set -eu
file=$1
folder=$PWD/$2

if command -v micromamba >/dev/null; then
  rm -rf "$folder"
  exec micromamba create --yes --quiet --prefix "$folder" --file "$file"
fi
for tool in mamba conda; do
  if command -v $tool >/dev/null; then
    rm -rf "$folder"
    exec $tool env create --yes --quiet --prefix "$folder" --file "$file"
  fi
done
echo "Lockstep gets its libraries from conda-forge, and needs micromamba, mamba or conda for that." >&2
echo "See https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
exit 1
