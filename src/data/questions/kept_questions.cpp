// Stores a job's validation questions in the cache, as CBOR and then a checksum.
#include <unistd.h>

#include "base/hash.h"
#include "data/cache/job_sources.h"
#include "data/questions/question.h"

namespace braise {

BRAISE_JSON_FIELDS(EncodedPrompt, ids, chat, text)
BRAISE_JSON_FIELDS(Choice, text, ids)
BRAISE_JSON_FIELDS(Question, where, record, prompt, encoded, images, references, choices)

namespace {

// Raise it when the same records would give other questions.
constexpr int kQuestionsVersion = 2;

// The folder's own name stands for the files, the tokenizer and the data settings.
fs::path questions_file(const QuestionRules& rules, DataSplit split, int64_t limit) {
  const Job& job = rules.job;
  const Json key = Json::array({limit, rules.with_choices, rules.style.chat, rules.style.separator,
                                rules.style.system, job.model.architecture.max_positions,
                                split == DataSplit::kTrain ? job.data.train : job.data.validation});
  return fs::path(job.data.validation_shards) /
         fmt::format("questions-{}.v{}", hash_hex(json_text(key)), kQuestionsVersion);
}

std::string questions_bytes(const std::vector<Question>& questions) {
  std::string bytes;
  Json::to_cbor(Json(questions), bytes);
  return bytes + hash_hex(bytes);
}

// Nothing if they are damaged, or do not survive the round trip, as two columns of one name would not.
std::optional<std::vector<Question>> questions_of_bytes(std::string_view bytes) {
  const size_t checksum_bytes = hash_hex("").size();
  if (bytes.size() < checksum_bytes) return std::nullopt;
  const std::string_view content = bytes.substr(0, bytes.size() - checksum_bytes);
  if (!bytes.ends_with(hash_hex(content))) return std::nullopt;
  const Json stored = Json::from_cbor(content, /*strict=*/true, /*allow_exceptions=*/false);
  if (stored.is_discarded()) return std::nullopt;
  auto questions = stored.get<std::vector<Question>>();
  if (questions_bytes(questions) != bytes) return std::nullopt;
  return questions;
}

}  // namespace

std::vector<Question> recall_validation_questions(const QuestionRules& rules, int64_t limit) {
  const DataSpec& data = rules.job.data;
  if (data.validation.empty() && (data.train.empty() || !may_hold_out_examples(data))) return {};
  const DataSplit split = data.validation.empty() ? DataSplit::kTrain : DataSplit::kValidation;
  const fs::path file = questions_file(rules, split, limit);
  const std::string stored = unless_refused([&] { return read_file(file, SIZE_MAX - 1); }).value_or("");
  if (std::optional<std::vector<Question>> kept = questions_of_bytes(stored)) return *std::move(kept);

  DataCache cache(cache_folder_of(data, split));
  std::vector<Question> questions = read_validation_questions(rules, limit, cache);
  const std::optional<bool> is_same = has_files_of_its_rows(rules.job, split, &rules.tokenizer, cache);
  if (is_same == false) {
    refuse("{}: the records to answer must be read from the files, and some are gone or have just changed",
           recipe_key(split));
  }
  if (is_same && ::access(data.validation_shards.c_str(), W_OK) == 0)
    write_file(file, questions_bytes(questions));
  return questions;
}

}  // namespace braise
