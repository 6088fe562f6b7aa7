braise_library(storage PCH core
  SOURCES
    bucket_checkpoints.cpp bucket_claim.cpp bucket_exports.cpp bucket_folder.cpp bucket_mirror.cpp inputs.cpp
    sagemaker_mirror.cpp
  USES braise_agent braise_formats ${CMAKE_DL_LIBS})

target_sources(braise-arrow PRIVATE s3_module.cpp)
