braise_program(braise PCH core
  SOURCES
    command.cpp
    main.cpp
    recipe_job.cpp

    # recipe commands
    config_command.cpp
    recipes_command.cpp

    # data commands
    data_command.cpp

  USES
    braise_base
    braise_data
    braise_hub
    braise_recipe
)
