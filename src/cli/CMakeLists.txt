braise_program(braise PCH core
  SOURCES
    command.cpp
    main.cpp
    recipe_arguments.cpp
    recipe_job.cpp
    eval_command.cpp
    export_command.cpp
    generate_command.cpp
    model_options.cpp
    run_command.cpp

    # recipe commands
    completion_command.cpp
    config_command.cpp
    recipes_command.cpp

    # cluster commands
    job_commands.cpp
    report_command.cpp
    node_command.cpp

    # checks before a run
    doctor_command.cpp
    fitting.cpp
    plan_command.cpp
    rehearsal.cpp

    # hyperpod commands
    hyperpod_cluster_commands.cpp
    hyperpod_job_commands.cpp
    start_job_command.cpp

    # data commands
    data_command.cpp

  USES
    braise_agent
    braise_base
    braise_data
    braise_hub
    braise_launch
    braise_plan
    braise_recipe
    braise_report
    braise_storage
)
