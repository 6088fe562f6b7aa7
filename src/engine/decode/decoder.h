// Generates from a model, for many sequences at once.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/model/walk.h"

namespace braise {

struct Prompt {
  std::vector<int32_t> ids;
  std::vector<std::string> images;  // The JPEG or PNG file of each image token.
  // A draw depends on this, the sample's number and the token's position, and never on the other sequences.
  uint64_t random_key = 0;
};

struct GenerationSettings {
  Sampling sampling;
  int64_t samples = 1;  // For each prompt. They share its prefill, and the pages that it fills.
  int64_t max_new_tokens = 64;
  std::vector<int32_t> stop_ids;
  int64_t max_length = 0;  // Of a prompt and its completion together. 0: no limit.
  bool with_log_probabilities = false;
};

struct Completion {
  std::vector<int32_t> ids;
  std::optional<int32_t> stop_id;        // It is not among `ids`. Nothing if the length ran out.
  std::vector<float> log_probabilities;  // If asked for: of each draw at its temperature, the stop too.
};

// Completions are numbered by prompt, and then by sample.
struct GenerationWatcher {
  std::function<void(size_t completion, int32_t id)> on_token;  // Only for this rank's own prompts.
  std::function<void(size_t completion, const Completion&)> on_completion;
};

// A prompt, and from `first` on the tokens whose likelihood is wanted.
struct Continuation {
  Prompt whole;
  int64_t first;
};

struct DecoderLimits {
  // Decoded together by one copy of the model, unless one prompt has more samples. 0: what suits the device.
  int64_t sequences = 0;
  int64_t cached_tokens = 0;  // Likewise. 0: what half of the free memory holds.
};

// The default of DecoderLimits::cached_tokens. All ranks call it together, and get that of the fullest.
int64_t cached_tokens_that_fit(const Model& model);

// It runs in any layout. All ranks make the same calls, and get the same results. The ranks along data x
// context each take a share of the prompts.
class Decoder {
 public:
  explicit Decoder(Model& model, DecoderLimits limits = {});

  // A prompt joins the batch as soon as there is room for the longest completions that it may get.
  std::vector<Completion> generate(std::span<const Prompt> prompts, const GenerationSettings& settings,
                                   const GenerationWatcher& watcher = {});

  // The sum of the log-probabilities of each one's tokens.
  std::vector<double> log_likelihoods(std::span<const Continuation> continuations);

  // fp32 [positions, V] on the host.
  Tensor logits(const Prompt& prompt);

 private:
  Model& model_;
  DecoderLimits limits_;
  Walk walk_;
};

}  // namespace braise
