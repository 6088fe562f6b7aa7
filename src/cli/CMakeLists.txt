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
)
