#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/records.h"

namespace braise {

// What a record means, whatever its columns are called.
struct Example {
  enum class Shape { kText, kPair, kChat, kTokenized };

  Shape shape = Shape::kText;
  std::string reading;  // "pairs from `question`, `answer`", for the user to check
  std::string text;

  // kChat and kPair: OpenAI-style, with string contents. A pair is a user and an assistant turn, perhaps
  // after a system turn.
  Json messages;
  Json tools;
  std::vector<bool> learned_replies;  // One for each assistant turn.

  // kTokenized, without padding.
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

// Rejects a record of no known shape, or with a wrong value, naming the field. Consumes `fields`.
Example read_example(Json& fields, const ColumnNames& columns, int64_t vocabulary_size);

bool has_known_shape(const std::vector<std::string>& names, const ColumnNames& columns);
bool may_use_column(const std::string& name, const ColumnNames& columns);
std::string explain_unknown_columns(const std::vector<std::string>& names, const ColumnNames& columns);

// Refuses a model.data.columns that is no shape.
void check_column_names(const ColumnNames& columns);

}  // namespace braise
