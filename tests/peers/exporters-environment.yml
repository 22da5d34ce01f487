# For exporters.py alone: these need an older onnx than the other comparisons.
name: lockstep-exporters
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.12.*
  - pip
  - pip:
      - numpy==2.2.*
      - paddlepaddle==3.3.*
      - paddle2onnx==2.1.*
      - tensorflow-cpu==2.22.*
      - keras==3.16.*
      - tf2onnx==1.17.*
      - packaging
      - setuptools
