// Converts a Hugging Face folder to one GGUF file, as llama.cpp and Ollama load it.
#pragma once

#include <string>
#include <vector>

#include "arch/architecture.h"
#include "base/files.h"
#include "text/text_model.h"

namespace braise {

inline const std::vector<std::string> kGgufTypes = {"f16", "bf16", "q8_0", "fp32"};

// Refuses a model that llama.cpp would compute differently, or a tokenizer that it would split differently.
// Returns what the user should know of the rest.
std::vector<std::string> check_fits_gguf(const Architecture& model, const TextModel& tokenizer);

struct GgufRequest {
  fs::path weights;  // The folder of the safetensors files.
  const Architecture& model;
  const TextModel& tokenizer;
  std::string name;
  std::string type;  // Of the matrices: one of kGgufTypes.
};

void write_gguf(const fs::path& file, const GgufRequest& request);

}  // namespace braise
