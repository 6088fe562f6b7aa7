braise_library(kernels PCH aten
  SOURCES device.cpp inputs.cpp twin_check.cpp twins.cpp
  USES braise_base torch)
add_subdirectory(cuda)
braise_unit_test(kernels PCH aten SOURCES cuda_test.cpp kernels_test.cpp USES braise_kernels)
