# NVIDIA's headers and libraries. `make cuda` installs them into .cuda/ if the machine has none.
name: lockstep-cuda
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version 13.0.* # Its compiled kernels load on every driver for CUDA 13.
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64
  - cuda-nvrtc-dev
  - libcublas-dev
  - libcudnn-dev >=9.17,<10
  - nccl >=2.28,<3
  - cuda-driver-dev # The driver's stub, with which cuDNN plans on a machine that has no GPU.
