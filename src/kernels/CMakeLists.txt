braise_library(kernels PCH aten
  SOURCES device.cpp inputs.cpp twins.cpp
  USES braise_base torch)
target_sources(braise_kernels PRIVATE no_cuda.cpp)
