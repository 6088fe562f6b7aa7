braise_library(base PCH core
  SOURCES activity.cpp descriptors.cpp efa.cpp error.cpp files.cpp gpu_driver.cpp hash.cpp host.cpp installation.cpp
    json.cpp process.cpp s3_address.cpp strings.cpp terminal.cpp
  USES ${XXHASH_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(braise_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
if(TARGET torch_cuda AND CUDAToolkit_VERSION VERSION_LESS 13)
  set_source_files_properties(gpu_driver.cpp PROPERTIES COMPILE_DEFINITIONS BRAISE_CUDA_12)
endif()
braise_unit_test(base PCH core SOURCES gpu_driver_test.cpp USES braise_base)
