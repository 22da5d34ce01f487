#!/bin/sh
# get-fashion-mnist.sh FOLDER: fills FOLDER/train and FOLDER/test with Fashion-MNIST (Zalando
# Research, MIT licence), from Debian's package where apt has it and else from its publisher.
set -eu
mkdir -p "$1"
cd "$1"
[ ! -e complete ] || exit 0

publisher=https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion
files="train-images-idx3 train-labels-idx1 t10k-images-idx3 t10k-labels-idx1"

# Package lists of its own let apt work with no root, and where it has never been updated.
private_apt() {
  apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" \
    -o APT::Sandbox::User="$(id -un)" "$@"
}

from_debian() {
  command -v apt-get >/dev/null || return 1
  mkdir -p lists/partial cache/archives/partial
  private_apt update 2>/dev/null || true
  private_apt download dataset-fashion-mnist &&
    dpkg-deb --extract dataset-fashion-mnist_*.deb package &&
    mv package/usr/share/datasets/fashion-mnist/*.gz .
}

from_publisher() {
  for file in $files; do
    curl --fail --silent --show-error --location --remote-name "$publisher/$file-ubyte.gz"
  done
}

echo "getting Fashion-MNIST"
rm -rf download
mkdir -p download train test
(cd download && { from_debian || from_publisher; })
gunzip <download/train-images-idx3-ubyte.gz >train/image.idx
gunzip <download/train-labels-idx1-ubyte.gz >train/label.idx
gunzip <download/t10k-images-idx3-ubyte.gz >test/image.idx
gunzip <download/t10k-labels-idx1-ubyte.gz >test/label.idx
rm -rf download
touch complete
