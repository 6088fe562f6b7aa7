braise_folder(cli PCH core EXCEPT ^main USES braise_cluster braise_gguf braise_report braise_storage)
braise_program(braise PCH core SOURCES main.cpp USES braise_cli)
