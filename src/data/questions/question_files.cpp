// Reads questions from files, and finds again the records that a run holds out.
#include <set>

#include "base/strings.h"
#include "data/cache/job_sources.h"
#include "data/questions/question.h"
#include "data/shard_builder.h"

namespace braise {
namespace {

using TakeRecord = std::function<bool(Record&)>;  // False ends the file.

// Each line of a text file is a prompt.
void read_lines(const SourceFile& file, const TakeRecord& take) {
  int64_t number = 0;
  for (const std::string& line :
       split(decode_text(read_file(file.path, kMaxRecordBytes), file.path.string()), '\n')) {
    Record record{.location = {&file, ++number}, .fields = {{"prompt", line}}};
    if (!trimmed(line).empty() && !take(record)) return;
  }
}

void read_records(const SourceFile& file, const DataSpec& data, const TakeRecord& take) {
  if (file.format == FileFormat::kText) return read_lines(file, take);
  const std::unique_ptr<RecordReader> reader =
      file.format == FileFormat::kJson  ? read_json_records(file)
      : file.format == FileFormat::kCsv ? read_csv_records(file, data.columns, /*prompts_suffice=*/true)
                                        : read_whole_table_records(file);
  while (std::optional<Record> record = reader->next()) {
    if (!take(*record)) return;
  }
}

// Adds the questions of the records that are `wanted`, until there are `limit`.
void add_questions(std::vector<Question>& questions, const std::vector<SourceFile>& files,
                   const QuestionRules& rules, int64_t limit,
                   const std::function<bool(const RecordLocation&)>& wanted) {
  const auto has_room = [&] { return limit == 0 || std::ssize(questions) < limit; };
  for (const SourceFile& file : files) {
    if (!has_room()) return;
    read_records(file, rules.job.data, [&](Record& record) {
      if (!wanted(record.location)) return true;
      if (std::ssize(questions) == kMostQuestions)
        refuse("{}: there are more than the limit of {} records; divide them", file.path.string(),
               format_count(kMostQuestions));
      try {
        if (!record.problem.empty()) throw BadRecord(record.problem);
        questions.push_back(read_question(
            record.form == Record::Form::kJsonText ? parse_record(record.text) : std::move(record.fields),
            record.location, rules));
        if (rules.filters && leaves_out(rules.job, questions.back().encoded)) questions.pop_back();
      } catch (const BadRecord& error) {
        if (!rules.job.data.skip_bad_records) refuse("{}: {}", record.location.text(), error.what());
      }
      return has_room();
    });
  }
}

}  // namespace

std::vector<Question> read_questions(const std::string& path, const QuestionRules& rules, int64_t limit) {
  std::vector<Question> questions;
  add_questions(questions, find_sources({.validation = {path}}, DataSplit::kValidation).files, rules, limit,
                [](const RecordLocation&) { return true; });
  if (questions.empty()) refuse("{} holds no record to answer", path);
  return questions;
}

std::vector<Question> read_validation_questions(const QuestionRules& rules, int64_t limit) {
  DataCache none({}, DataCache::Use::kOnce);
  return read_validation_questions(rules, limit, none);
}

std::vector<Question> read_validation_questions(const QuestionRules& rules, int64_t limit, DataCache& cache) {
  const bool holds_out = rules.job.data.validation.empty();
  const std::vector<JobSource> sources =
      find_each_source(rules.job.data, holds_out ? DataSplit::kTrain : DataSplit::kValidation, cache);
  QuestionRules as_trained = rules;
  as_trained.filters = true;
  std::vector<Question> questions;
  for (size_t index = 0; index < sources.size(); ++index) {
    std::vector<SourceFile> files = sources[index].found.files;
    std::erase_if(files, [](const SourceFile& file) { return file.format == FileFormat::kText; });
    // Sources share the limit, and one that has too few leaves the rest to those after it.
    const int64_t share = (limit - std::ssize(questions)) / static_cast<int64_t>(sources.size() - index);
    if (files.empty() || (limit > 0 && share == 0)) continue;
    std::set<std::string> held;
    if (holds_out) {
      held = find_held_out(sources[index].found.files, rules.job, &rules.tokenizer, share);
      if (held.empty()) continue;
    }
    const int64_t end = std::ssize(questions) +
                        (limit > 0 && (!holds_out || share < std::ssize(held)) ? share : std::ssize(held));
    add_questions(
        questions, files, as_trained, holds_out || limit > 0 ? end : 0,
        [&](const RecordLocation& location) { return !holds_out || held.contains(location.text()); });
  }
  return questions;
}

}  // namespace braise
