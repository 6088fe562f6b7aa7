// Example: what a Record means (text, a pair, a chat or token ids), whatever its columns are called.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "data/readers/record.h"

namespace braise {

// An image, not yet read.
struct ImageField {
  std::string field;  // "images[0]"
  Json source;        // A path, bytes, or an object that holds either.
  size_t message = 0;
  size_t offset = 0;  // In that message's content.
};

struct ExampleRules;

struct Example {
  enum class Shape { kText, kPair, kChat, kTokenized };

  Shape shape = Shape::kText;
  std::string reading;  // "pairs from `question`, `answer`", for the user to check
  std::string text;

  // kChat and kPair: OpenAI-style, with string contents. A pair is a user and an assistant turn, perhaps
  // after a system turn.
  Json messages;
  Json tools;
  Json variables;                               // For the template: `chat_template_kwargs` and `documents`.
  std::vector<bool> learned;                    // For each message.
  std::vector<std::string> unused_in_messages;  // Their fields that nothing reads.
  bool from_preference = false;                 // One side of a preference.
  bool labelled_bad = false;

  // kTokenized, without padding.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;

  const ExampleRules* rules = nullptr;
  std::vector<ImageField> images;  // In the order in which they appear in the chat.
};

// What reading a record depends on.
struct ExampleRules {
  const ColumnNames& columns;
  const std::vector<std::string>& ignored_fields;
  int64_t vocabulary_size;
  bool takes_images;
  const TextModel* tokenizer;       // For what its template reads. May be null.
  bool reads_both_answers = false;  // Of a preference.
};

// Rejects a record of no known shape, with a wrong value, or with a field that bears on its meaning and would
// not reach training. The message names the field. Consumes `fields`.
Example read_example(Json& fields, const ExampleRules& rules);

// The same for the chosen and then the rejected side of a preference.
std::array<Example, 2> read_preference_pair(Json& fields, const ExampleRules& rules);

bool has_known_shape(const std::vector<std::string>& names, const ColumnNames& columns);
bool may_use_column(const std::string& name, const ColumnNames& columns);
std::string explain_unknown_columns(const std::vector<std::string>& names, const ColumnNames& columns);

// Refuses a model.data.columns that is no shape.
void check_column_names(const ColumnNames& columns);

}  // namespace braise
