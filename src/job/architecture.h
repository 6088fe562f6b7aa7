#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/json.h"

namespace braise {

// Llama 3.1's stretching of the low rotary frequencies.
struct RopeScaling {
  double factor = 8;
  double low_freq_factor = 1;
  double high_freq_factor = 4;
  int64_t original_max_position_embeddings = 8192;

  bool operator==(const RopeScaling&) const = default;
};

// What a model computes. The defaults are those of transformers' LlamaConfig.
struct Architecture {
  std::string family = "llama";  // config.json's model_type
  int64_t layers = 32;
  int64_t hidden = 4096;
  int64_t heads = 32;
  int64_t kv_heads = 32;
  int64_t head_dim = 128;
  int64_t ffn = 11008;
  int64_t vocab = 32000;
  int64_t max_positions = 2048;  // Only written to exports: rotary positions have no limit.
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling;
  bool tied_embeddings = false;
  double init_std = 0.02;
};

// Reads a Hugging Face config.json, in either layout of the rotary settings. Refuses unknown families,
// conflicts, and every setting that would change the result and that Braise does not compute.
Architecture architecture_from_config(const Json& config, std::string_view origin);

// A config.json that old and new transformers read alike. Keys of `base` that say nothing about the
// arithmetic, such as token ids, carry over.
Json config_from_architecture(const Architecture& architecture, const Json& base);

// Adds what makes the dimensions impossible, in recipe keys.
void check_architecture(const Architecture& architecture, Problems& problems);

}  // namespace braise
