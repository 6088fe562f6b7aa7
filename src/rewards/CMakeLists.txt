braise_folder(rewards PCH core USES braise_data braise_hub)
braise_unit_test(rewards PCH core SOURCES rewards_test.cpp USES braise_rewards)
