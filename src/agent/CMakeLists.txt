braise_library(agent PCH core
  SOURCES agent.cpp attempts.cpp disk_room.cpp earlier_run.cpp engine.cpp folders.cpp generation.cpp launch.cpp link.cpp
          lock.cpp nodes.cpp preparation.cpp progress.cpp ranks.cpp run_folder.cpp saved_model.cpp script.cpp
          sockets.cpp supervisor.cpp watchdog.cpp
  USES braise_data braise_formats braise_hub braise_job braise_text)
braise_unit_test(agent PCH core SOURCES watchdog_test.cpp USES braise_agent)
