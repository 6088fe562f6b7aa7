# What needs no LibTorch is kept apart: it compiles and lints several times faster.
braise_library(train_host PCH core
  SOURCES checkpoint_writer.cpp dealing.cpp heartbeat.cpp metrics.cpp network.cpp path_choice.cpp resume.cpp
          rows.cpp sampling.cpp shared_prefixes.cpp
  USES braise_formats)

set_source_files_properties(checkpoint_writer.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)

braise_program(braise-engine PCH aten
  SOURCES auto_recompute.cpp export.cpp hardware.cpp inference.cpp main.cpp micro_batch.cpp race.cpp routing.cpp
          row_share.cpp saver.cpp step.cpp stored_weights.cpp trace.cpp trainer.cpp training_state.cpp walk.cpp
  USES braise_model braise_plan braise_train_host)

braise_unit_test(train PCH core
  SOURCES dealing_test.cpp layout_test.cpp network_test.cpp path_choice_test.cpp train_test.cpp
  USES braise_train_host)
