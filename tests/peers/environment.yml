# For the comparisons with outside packages, except exporters.py.
name: lockstep-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.12.*
  - pytorch 2.10.* cpu_*
  - torchvision 0.25.*
  - onnx 1.21.*
  - onnxruntime 1.24.*
  - onnxscript 0.5.*
  - safetensors
  - pip
  - pip:
      - timm==1.1.*
      - transformers==5.27.*
