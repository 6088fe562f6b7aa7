braise_library(kernels PCH aten
  SOURCES device.cpp inputs.cpp twin_check.cpp twins.cpp
  USES braise_base torch)
target_sources(braise_kernels PRIVATE no_cuda.cpp)
braise_unit_test(kernels PCH aten SOURCES kernels_test.cpp USES braise_kernels)
