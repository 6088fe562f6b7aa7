// Compares the tokenizer's ids with the rows of the model's tables.
#include "data/vocabulary/job_tokenizer.h"

#include "arch/vision.h"
#include "base/error.h"
#include "formats/model_folder.h"
#include "text/text_files.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

// One more than the largest id that is no added token.
int64_t ordinary_ids(const Tokenizer& tokenizer) {
  int64_t end = tokenizer.id_limit();
  while (end > 0 && tokenizer.added().contains(static_cast<int32_t>(end - 1))) --end;
  return end;
}

// "" if there is none. An instruct model's tokenizer may rename the reserved tokens of its base.
std::string first_difference(const Tokenizer& given, const Tokenizer& theirs, std::string_view given_name,
                             std::string_view their_name) {
  for (int32_t id = 0; id < theirs.id_limit(); ++id) {
    if (theirs.token(id) == given.token(id) || theirs.added().contains(id) || theirs.token(id).empty())
      continue;
    return fmt::format("{} has {:?} for the id {}, and {} has {:?}", given_name, given.token(id), id,
                       their_name, theirs.token(id));
  }
  return "";
}

void fit_vocabulary(Job& job, const TextModel& tokenizer) {
  Architecture& model = job.model.architecture;
  const int64_t rows = embedding_rows(model);
  const int64_t size = tokenizer.vocabulary_size();
  // Tokens that were added to a trained model's tokenizer get rows. A size for a random start is as the user
  // set it.
  const int64_t needed =
      job.model.weights_dir.empty() ? tokenizer.size_before_changes() : ordinary_ids(tokenizer.tokenizer());
  if (needed > rows) {
    refuse(
        "the tokenizer ({}) has {} ids, but the model's vocabulary has only {}. Set "
        "model.data.tokenizer_name to the model's own tokenizer or, for a random start, raise "
        "model.vocab_size",
        job.data.tokenizer, tokenizer.size_before_changes(), model.vocab);
  }
  const int64_t first_new = std::min(rows, tokenizer.size_before_changes());
  if (first_new == size) return;
  if (model.vision || model.layer_input_width() > 0)
    refuse(
        "a {} cannot take new tokens, such as {}; leave out model.data.added_tokens, and choose a "
        "model.data.chat_template whose tokens it has",
        model.vision ? "vision model" : "model with per-layer embeddings",
        tokenizer.tokenizer().token(static_cast<int32_t>(first_new)));
  StoredTables& stored = remember_stored_tables(job.model);
  stored.first_new = std::min(stored.first_new, first_new);
  stored.end_of_new = std::max(stored.end_of_new, size);
  model.vocab = std::max(model.vocab, size);
}

}  // namespace

std::unique_ptr<TextModel> load_tokenizer(Job& job) {
  const DataSpec& data = job.data;
  const TextChanges changes{data.chat_template, data.chat_template_kwargs, data.added_tokens};
  if (data.tokenizer.empty() && data.vocab_file.empty()) {
    if (data.chat_template.empty() && data.added_tokens.empty()) return nullptr;
    refuse(
        "model.data.chat_template and added_tokens need a tokenizer, and the model has none; set "
        "model.data.tokenizer_name");
  }
  auto tokenizer = data.tokenizer.empty() ? std::make_unique<TextModel>(
                                                gpt2_text_files(data.vocab_file, data.merge_file), changes)
                                          : std::make_unique<TextModel>(data.tokenizer, changes);
  fit_vocabulary(job, *tokenizer);
  return tokenizer;
}

void use_exported_tokenizer(Job& job, const fs::path& folder) {
  job.data.tokenizer = folder;
  job.data.chat_template.clear();
  job.data.added_tokens.clear();
}

void check_tokenizer_belongs(const Job& job) {
  const std::string& weights = job.model.weights_dir;
  const std::string& named = job.data.tokenizer;
  std::error_code absent;
  if (weights.empty() || named.empty() || fs::equivalent(named, weights, absent)) return;
  const TextModel given(named);
  const auto refuse_it = [&](const std::string& evidence) {
    refuse(
        "the tokenizer {} does not belong to the weights of {}: {}. Leave model.data.tokenizer_name unset. "
        "To "
        "borrow only its chat template, name it in model.data.chat_template. To train the weights anew for "
        "it, "
        "copy its files into a copy of the model's folder",
        named, job.model.source, evidence);
  };
  if (!has_tokenizer(weights)) {
    // A vocabulary is padded to a round size, or has room for a few more tokens.
    const int64_t vocab = stored_architecture(job.model).vocab;
    if (vocab > given.vocabulary_size() + given.vocabulary_size() / 8 + 1024)
      refuse_it(fmt::format("it has {} ids, and they have {}", given.vocabulary_size(), vocab));
    return;
  }
  // One that we cannot read may be why another was named.
  const auto own = unless_refused([&] { return std::make_shared<TextModel>(weights); });
  if (!own) return;
  if (const std::string evidence =
          first_difference(given.tokenizer(), (*own)->tokenizer(), "it", "their own");
      !evidence.empty())
    refuse_it(evidence);
}

void check_guide_reads_alike(Job job) {
  const ModelSpec guide = job.guide.value().model;
  const std::unique_ptr<TextModel> given = load_tokenizer(job);
  const auto refuse_it = [&](const std::string& evidence) {
    refuse(
        "{} does not share the vocabulary of the model in training: {}. Choose a teacher or reference with "
        "the same tokenizer",
        guide.source, evidence);
  };
  if (!given || !has_tokenizer(guide.weights_dir)) {
    if (guide.architecture.vocab != job.model.architecture.vocab)
      refuse_it(fmt::format("it has {} ids, and that model {}", guide.architecture.vocab,
                            job.model.architecture.vocab));
    return;
  }
  const TextModel own(guide.weights_dir);
  if (const std::string evidence =
          first_difference(given->tokenizer(), own.tokenizer(), "that model", "this one");
      !evidence.empty())
    refuse_it(evidence);
  const int64_t known = std::min(own.vocabulary_size(), guide.architecture.vocab);
  if (known < given->vocabulary_size())
    refuse_it(fmt::format("it lacks the token {:?}", given->tokenizer().token(static_cast<int32_t>(known))));
}

}  // namespace braise
