find_package(CLI11 REQUIRED)

braise_program(braise PCH core
  SOURCES
    command.cpp
    main.cpp

    # recipe commands
    config_command.cpp
    recipes_command.cpp

    # data commands

  USES
    braise_base
    braise_recipe
    CLI11::CLI11)
# The parser runs once, and optimizing its headers would double the time that this file takes to compile.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS BRAISE_VERSION="${PROJECT_VERSION}")
