#!/bin/sh
# Trains a small residual net on Fashion-MNIST with two ranks, stops part-way, and resumes.
# Run it by `make demo`.
set -eu
cd "$(dirname "$0")/.."
PATH=$PWD/build/bin:$PWD/.deps/bin:$PATH
data=build/fashion-mnist
model=build/fashion_net.onnx
run=build/demo

# Open MPI refuses root, and counts two threads of one core as one slot, unless told otherwise.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
launch="mpirun -np 2 --oversubscribe --bind-to none"

examples/get-fashion-mnist.sh $data
rm -rf $run

set -x
fashion_net $model
$launch lockstep train $model --data $data/train --eval-data $data/test --out $run \
  --batch 128 --epochs 3 --lr 0.005 --schedule cosine --warmup 50 --precision auto \
  --eval-every 469 --stop-after 600
$launch lockstep resume $run
