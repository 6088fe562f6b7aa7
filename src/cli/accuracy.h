// `eval --reward`: scores a model's answers, and compares them with another model's.
#pragma once

#include "cli/answer_options.h"

namespace braise {

inline constexpr AnswerSettings kScoredAnswers{.max_new_tokens = 512, .temperature = 0};

struct Accuracy {
  Json fields;       // For the command's JSON.
  std::string text;  // The same for a person.
};

// Writes the answers to a file, also if a reward command fails.
Accuracy measure_accuracy(const SavedModel& model, const Invocation& invocation);

}  // namespace braise
