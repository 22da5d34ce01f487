# The newest PyTorch, which is the one timed. It does not solve beside onnx.
name: lockstep-peer
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.13.*
  - pytorch >=2.14 cpu_mkl*
  - numpy
