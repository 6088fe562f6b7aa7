cmake_minimum_required(VERSION 3.25)
project(braise LANGUAGES CXX)

option(BRAISE_ENGINE_ONLY "Build only braise-engine, which needs just LibTorch and a few small libraries" OFF)
option(BRAISE_TESTS "Define the unit tests (target: unit-tests)" ON)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Libraries.cmake)

# Each folder is a target, so the linker enforces the layering in docs/architecture.md.
foreach(folder base job plan image formats kernels parallel model train)
  add_subdirectory(src/${folder})
endforeach()
if(NOT BRAISE_ENGINE_ONLY)
  foreach(folder recipe text data agent storage launch report cli)
    add_subdirectory(src/${folder})
  endforeach()
endif()

include(cmake/Install.cmake)
