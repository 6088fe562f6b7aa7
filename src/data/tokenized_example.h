// TokenizedExample: the ids and labels of one Record, before packing.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/readers/record.h"
#include "job/job.h"
#include "text/text_model.h"

namespace braise {

// A warning that ends so says why its record was dropped.
inline constexpr const char* kGotDropped = ", and got dropped";
// The warning for a preference that is read as a plain chat.
inline constexpr const char* kOnlyChosenIsLearned =
    "had a `chosen` and a `rejected` answer, and only the chosen one is learned. fine-tuning/dpo learns from "
    "both";

struct TokenizedExample {
  enum class Kind {
    kText,       // All learned; may be cut across rows.
    kWhole,      // A chat, pair or caption, which is never split across rows.
    kTokenized,  // A row already.
    kPair,       // A row of two documents: the chosen answer's and the rejected one's.
    kPrompt,     // A row that has a `record`, and nothing to learn.
  };

  Kind kind = Kind::kText;
  RecordLocation location;
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;        // Aligned with the ids, the first kNoTarget. Empty for kText.
  std::vector<std::string> images;    // As in Row.
  std::vector<fs::path> image_files;  // Those that the record names, also if it is bad.
  std::vector<size_t>
      document_starts;  // In the ids, but for the first. In a kText each follows an end token.
  std::string record;   // As in Row.
  bool first = true;    // A text file comes in several passages, and a chat may take several rows.
  bool last = true;
  bool truncated = false;
  bool is_bare_pair = false;    // No template joins its prompt and its answer.
  bool thinks = false;          // Its reasoning turned on a switch of the template.
  bool dropped = false;         // There is nothing in it to learn.
  std::string problem;          // Why it is a bad record, with its location.
  bool skipping_helps = false;  // False for a BadFile.
  std::string reading;          // As in Example.
  std::string title;            // As in Record.
  // Each completes "N of the records ...".
  std::vector<std::string> warnings;
  uint64_t split_hash = 0;  // Decides whether it is held out. It depends only on the seed and the content.

  bool is_whole() const { return kind != Kind::kText && kind != Kind::kTokenized; }
};

// Refuses a null tokenizer, saying that the text at `location` needs one.
const TextModel& require_tokenizer(const TextModel* tokenizer, const RecordLocation& location);

// Whether a document of so many tokens is longer than a row. Rejects one that may not be cut.
bool must_truncate(size_t tokens, const DataSpec& data);

// Consumes the record's fields, and appends to `examples`. A bad record gives one with a `problem`.
// Thread-safe.
void tokenize_record(Record& record, const Job& job, const TextModel* tokenizer,
                     std::vector<TokenizedExample>& examples);

// The paths of the image files that a record names, as it spells them. It consumes the record's fields.
std::vector<std::string> image_paths_of(Record& record, const Job& job, const TextModel* tokenizer);

}  // namespace braise
