// Question: a record as something to ask a model, with what a right answer would be.
#pragma once

#include <functional>

#include "data/prompts.h"
#include "data/readers/record.h"

namespace braise {

class DataCache;

struct Choice {
  std::string text;
  std::vector<int32_t> ids;  // Those that follow the prompt's.
};

struct Question {
  std::string where;  // "my.jsonl, line 7"
  Json record;        // The data's own fields.
  Json prompt;        // A text, or the messages up to the answer.
  EncodedPrompt encoded;
  std::vector<std::string> images;      // JPEG or PNG files.
  std::vector<std::string> references;  // Any one of them is right. Empty if the record gives none.
  std::vector<Choice> choices;
};

struct QuestionRules {
  const Job& job;
  const TextModel& tokenizer;
  PromptStyle style;
  bool with_choices = false;  // Each record must then have some, and name the right one.
  bool filters = false;       // The caller drops what the job leaves_out(), so that need not fit the model.
};

// A prompt, a pair, or a chat up to its last answer. Rejects a record that training would, but for what it
// holds about the answer.
Question read_question(Json record, const RecordLocation& location, const QuestionRules& rules);

// The text of the prompt, or of a chat's last message before the answer.
std::string last_message(const Question& question);

// With null for the bytes of images and for broken text, which JSON cannot hold.
Json without_binary(const Json& value);

// Whether a column of this name is enough for a question.
bool is_prompt_column(const std::string& name, const ColumnNames& columns);

// In question_files.cpp. Both refuse a bad record by its place, unless the job skips those.
inline constexpr int64_t kMostQuestions = 1'000'000;

// The first `limit` of a file, folder or glob, or with 0 all.
std::vector<Question> read_questions(const std::string& path, const QuestionRules& rules, int64_t limit);

// The same of the records on which the job validates.
std::vector<Question> read_validation_questions(const QuestionRules& rules, int64_t limit);
std::vector<Question> read_validation_questions(const QuestionRules& rules, int64_t limit, DataCache& cache);

// In kept_questions.cpp. The same for a job whose rows are prepared. They are kept beside its validation
// rows, so that later launches need not read the files, nor have them.
std::vector<Question> recall_validation_questions(const QuestionRules& rules, int64_t limit);

}  // namespace braise
