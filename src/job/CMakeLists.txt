braise_library(job PCH core
  SOURCES architecture.cpp check.cpp choices.cpp config_reader.cpp context_split.cpp decoder_tensors.cpp family.cpp
    flops.cpp instances.cpp job.cpp layer_memory.cpp layout.cpp resume.cpp rotary.cpp save_policy.cpp
    schedule.cpp slices.cpp tensors.cpp vision.cpp families/falcon.cpp families/gpt2.cpp families/gpt_neox.cpp
    families/llama.cpp families/mistral.cpp families/mixtral.cpp families/mllama.cpp families/qwen.cpp
  USES braise_base)
