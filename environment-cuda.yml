# What a machine with an NVIDIA GPU adds to environment.yml. A package named in both is taken from here.
# Arrow 24 is the newest that shares its Abseil with this LibTorch. pip fetches cudnn-frontend's headers.
dependencies:
  - libtorch=2.10.*=cuda130_mkl*
  - libarrow=24
  - libparquet=24
  - cuda-version=13.0
  - cuda-nvcc=13.0
  - cuda-cudart-dev=13.0
  - cuda-nvrtc-dev=13.0
  - libcublas-dev=13
  - libcudnn-dev=9
  - libcusolver-dev=12
  - libcusparse-dev=12
  - pip
