// A job's tokenizer, and how the model's vocabulary follows it.
#pragma once

#include <memory>

#include "base/files.h"
#include "job/job.h"
#include "text/text_model.h"

namespace braise {

// Null if the job has none. It applies the recipe's template and tokens, and grows the job's vocabulary to
// hold new tokens. Refuses one whose ordinary ids do not fit the model.
std::unique_ptr<TextModel> load_tokenizer(Job& job);

// `folder` has the copy that was made for exports, with the recipe's template and tokens in it.
void use_exported_tokenizer(Job& job, const fs::path& folder);

// Refuses a tokenizer whose ids mean other things to the job's starting weights.
void check_tokenizer_belongs(const Job& job);

// The same for the job's teacher or reference, which must also know every token that the job adds.
void check_guide_reads_alike(Job job);

}  // namespace braise
