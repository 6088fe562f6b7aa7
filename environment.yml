# What Braise needs to build and run. Nothing here needs root.
name: braise
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.13.*=cpu_mkl*
  - gxx_linux-64=14
  - cmake=4
  - ninja=1
  - ccache=4
  - fmt=12
  - gtest=1
  - icu
  - libarrow=25
  - libparquet=25
  - libcurl=8
  - libhwy=1.4
  - libjpeg-turbo=3
  - libpng=1.6
  - libsentencepiece=0.2
  - libutf8proc=2
  - llama.cpp=*=cpu*  # It holds ggml, which writes GGUF.
  - nlohmann_json=3.12
  - openssl=3
  - pcre2=10
  - rapidjson=1.1.0.post20250205
  - xxhash=0.8
  - yaml-cpp=0.8
  - zlib=1
