// A question as a row of GRPO's data: its prompt's ids, and a record of all that its answers are scored by.
#pragma once

#include "data/questions/question.h"
#include "data/tokenized_example.h"

namespace braise {

// Consumes the record's fields. A prompt is never cut: one that leaves no room for an answer is bad, or under
// model.data.truncate is dropped.
void encode_prompt_row(Record& record, const Job& job, const TextModel& tokenizer,
                       TokenizedExample& tokenized);

// From such a row. Rows do not know their file, so the question's `where` quotes its prompt.
Question question_of_row(std::vector<int32_t> ids, std::string_view record);

}  // namespace braise
