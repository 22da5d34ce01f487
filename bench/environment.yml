# Exports the workloads and holds Lockstep against PyTorch.
name: lockstep-bench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.12.*
  - pytorch * cpu_mkl*
  - onnx 1.21.*
  - onnxscript
  - safetensors
  - torchvision
