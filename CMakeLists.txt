cmake_minimum_required(VERSION 3.25)
project(braise LANGUAGES CXX)

option(BRAISE_ENGINE_ONLY "Build only braise-engine, which needs just LibTorch and a few small libraries" OFF)
option(BRAISE_TESTS "Define the unit tests (target: unit-tests)" ON)

include(cmake/Compiler.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Libraries.cmake)

# docs/architecture.md says which folder may use which, and tests/source holds the includes to that.
foreach(folder base arch job plan image formats engine)
  add_subdirectory(src/${folder})
endforeach()
if(NOT BRAISE_ENGINE_ONLY)
  foreach(folder text gguf hub data rewards hydra recipe runs agent storage cluster report cli)
    add_subdirectory(src/${folder})
  endforeach()
endif()

include(cmake/Install.cmake)
