braise_folder(agent PCH core USES braise_rewards braise_runs)
braise_unit_test(agent PCH core SOURCES watchdog_test.cpp USES braise_agent)
