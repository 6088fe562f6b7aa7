find_package(yaml-cpp REQUIRED)

# recipes/ is compiled in, so the program needs no files beside it. recipes/root/ holds the root configuration
# and the cluster group; the rest is the group `recipes`.
file(GLOB_RECURSE recipe_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/recipes/*.yaml)
set(built_in_files "")
foreach(file ${recipe_files})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  string(REGEX REPLACE "^recipes/root/|\\.yaml$" "" name ${file})
  string(APPEND built_in_files "{\"${name}\", R\"yaml(${text})yaml\"},\n")
endforeach()
file(CONFIGURE OUTPUT built_in_files.inc CONTENT "@built_in_files@" @ONLY)

braise_library(recipe PCH core
  SOURCES buckets.cpp catalog.cpp cluster_spec.cpp corpora_spec.cpp defaults.cpp dialect.cpp dialect_keys.cpp
    expert_spec.cpp interpolation.cpp key_reference.cpp key_table.cpp keys.cpp lora_spec.cpp
    megatron_dialect.cpp model_spec.cpp neuron_recipe.cpp neuron_workload.cpp node.cpp node_type.cpp open_choices.cpp
    overrides.cpp parallel_spec.cpp precedence.cpp recipe.cpp sagemaker_defaults.cpp scalars.cpp secrets.cpp settings.cpp surroundings.cpp
    to_job.cpp to_workload.cpp trainium_dialect.cpp unsupported.cpp value_parser.cpp vision_spec.cpp yaml.cpp
  USES braise_job braise_formats yaml-cpp::yaml-cpp)
target_include_directories(braise_recipe PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

braise_unit_test(recipe PCH core SOURCES recipe_test.cpp USES braise_recipe)
