# What drivers older than 580 need in place of the packages of environment-cuda.yml.
dependencies:
  - libtorch=2.10.*=cuda129_mkl*
  - cuda-version=12.9
  - cuda-nvcc=12.9
  - cuda-cudart-dev=12.9
  - cuda-nvrtc-dev=12.9
  - libcublas-dev=12
  - libcusolver-dev=11
  - libcusparse-dev=12
