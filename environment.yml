# Everything Lockstep links or launches with. `make` installs it into .deps/.
name: lockstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake >=3.25
  - ninja
  - pkg-config
  - openmpi >=5,<6
  - onednn >=3.7,<4 omp_*
  - sleef
  - protobuf-c
  - jansson
  - xxhash
  - zlib
  - libzip
  - libjpeg-turbo
  - libpng
  - popt
  - dlpack >=1,<2
  - cmocka
  - patchelf >=0.18
