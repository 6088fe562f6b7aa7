braise_library(base PCH core
  SOURCES activity.cpp efa.cpp error.cpp files.cpp hash.cpp host.cpp installation.cpp json.cpp process.cpp
    s3_address.cpp strings.cpp terminal.cpp
  USES ${XXHASH_LIBRARY} Threads::Threads)
target_include_directories(braise_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
