braise_library(formats PCH core
  SOURCES checkpoint.cpp model_folder.cpp safetensors.cpp tensorboard.cpp token_shards.cpp
  USES braise_job)
