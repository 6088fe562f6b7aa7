// The two halves of a GGUF file's description: the model's, and its vocabulary's.
#pragma once

#include <gguf.h>

#include <string>
#include <vector>

#include "arch/tensors.h"
#include "text/text_model.h"

namespace braise {

struct GgufTensor {
  std::string name;
  std::vector<TensorInfo> parts;  // Stacked along their first axis.
  int64_t experts = 0;  // If positive, each part is one expert's, and they get an axis of their own.
  // If positive, the rows of each head of this size are interleaved, for a rotation of neighbouring pairs.
  int64_t interleaved_head = 0;
  bool stays_fp32 = false;
  std::vector<float> values = {};  // In place of `parts`.
};

// Both refuse what GGUF cannot describe.
void describe_model_for_gguf(gguf_context* file, const Architecture& model);
void describe_vocabulary(gguf_context* file, const TextModel& tokenizer, int64_t size);

std::vector<GgufTensor> list_gguf_tensors(const Architecture& model);

}  // namespace braise
