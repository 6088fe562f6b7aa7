braise_library(formats PCH core
  SOURCES checkpoint.cpp corpus_blend.cpp exports.cpp image_settings.cpp megatron_corpus.cpp model_folder.cpp
    ownership.cpp row_images.cpp safetensors.cpp tensorboard.cpp token_shards.cpp
  USES braise_job)
braise_unit_test(token_shards PCH core SOURCES corpus_blend_test.cpp token_shards_test.cpp USES braise_formats)
