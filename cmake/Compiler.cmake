set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Users compile Braise on first use and most of it is glue, so -O1 is the default. braise_optimize() raises it
# for the files where a run spends its time.
set(BRAISE_CXX_FLAGS -O1 -Wall -Wextra -Wno-missing-field-initializers)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${BRAISE_CXX_FLAGS}>")

function(braise_optimize)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O2)
endfunction()

find_program(CCACHE ccache)
if(CCACHE)
  # These settings let ccache serve precompiled headers, and share its results between checkouts.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE} base_dir=${PROJECT_SOURCE_DIR} hash_dir=false
      sloppiness=pch_defines,time_macros,include_file_mtime,include_file_ctime)
endif()
