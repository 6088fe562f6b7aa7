find_package(Arrow REQUIRED)
find_package(Parquet REQUIRED)
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/reader.h REQUIRED)

braise_folder(data PCH core EXCEPT arrow_module
  USES braise_formats braise_image braise_text ${CMAKE_DL_LIBS})
target_include_directories(braise_data SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
# The parser makes a call for each byte unless those are inlined.
braise_optimize(readers/json_reader.cpp)

# Loaded on demand from beside the program; arrow_module.h says why.
add_library(braise-arrow MODULE readers/arrow_module.cpp)
braise_configure(braise-arrow "")
target_link_libraries(braise-arrow PRIVATE Arrow::arrow_shared Parquet::parquet_shared)
set_target_properties(braise-arrow PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_dependencies(braise_data braise-arrow)
