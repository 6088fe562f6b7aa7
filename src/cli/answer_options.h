// What `generate` and `eval --reward` share.
#pragma once

#include "agent/answers/conversation.h"
#include "cli/model_options.h"
#include "rewards/scorer.h"

namespace braise {

// `own`, then the options of prompts and of sampling, whose defaults are those of `usual`.
std::vector<Option> with_answer_options(std::vector<Option> own, const AnswerSettings& usual);
AnswerSettings answer_settings(const Invocation& invocation, AnswerSettings usual);

// Applies --chat, --raw and --system.
Respondent respondent_of(const SavedModel& model, const Invocation& invocation);

// Applies --columns and --ignore-fields. `prompts_suffice` lets the first name no completion.
void apply_record_options(const Invocation& invocation, DataSpec& data, bool prompts_suffice);

// The file, folder or glob of --data, which may be a Hub data set.
std::string data_path(const Invocation& invocation);

// Those of --data, or else the ones on which the run validated.
std::vector<Question> questions_of(const Invocation& invocation, const Respondent& model, bool with_choices);

// Runs an engine until all are answered. With a `scorer`, to which `answering` submits, until all are scored.
void run_answering(const Respondent& model, Answering& answering, Scorer* scorer = nullptr);

// A message about the records of --data, with options where it names the keys of a recipe.
std::string in_option_words(std::string message, const Invocation& invocation);

}  // namespace braise
