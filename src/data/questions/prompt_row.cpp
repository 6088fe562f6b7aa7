// The record is a JSON object; docs/formats.md lists its fields.
#include "data/questions/prompt_row.h"

#include "base/terminal.h"
#include "formats/tokens/token_shards.h"
#include "text/unicode.h"

namespace braise {

void encode_prompt_row(Record& record, const Job& job, const TextModel& tokenizer,
                       TokenizedExample& tokenized) {
  Question question = read_question(
      std::move(record.fields), record.location,
      {.job = job, .tokenizer = tokenizer, .style = style_in_training(job, tokenizer), .filters = true});
  tokenized.kind = TokenizedExample::Kind::kPrompt;
  tokenized.reading = question.references.empty() ? "prompts" : "prompts with their right answers";
  tokenized.is_bare_pair = !question.encoded.chat;
  tokenized.ids = std::move(question.encoded.ids);
  tokenized.labels.resize(tokenized.ids.size(), kNoTarget);
  tokenized.record = json_text(without_binary({{"record", question.record},
                                               {"prompt", question.prompt},
                                               {"references", question.references},
                                               {"chat", question.encoded.chat}}));
  if (const int64_t most = job.data.max_prompt_tokens; most > 0 && std::ssize(tokenized.ids) > most) {
    tokenized.dropped = true;
    tokenized.warnings.emplace_back(std::string("had a longer prompt than model.data.max_prompt_tokens") +
                                    kGotDropped);
    return;
  }
  const int64_t room = job.data.row_length - std::ssize(tokenized.ids);
  if (room >= job.objective.grpo.value().max_new_tokens) return;
  if (room <= 0 && !job.data.truncate) {
    reject(
        "its prompt has {} tokens, and a row holds {} with the answer. Shorten it, or set "
        "model.data.truncate=true to leave out such prompts",
        tokenized.ids.size(), job.data.row_length);
  }
  tokenized.dropped = room <= 0;
  tokenized.warnings.push_back(
      tokenized.dropped
          ? std::string(
                "had a prompt that fills model.max_context_width, which leaves no room for an answer") +
                kGotDropped
          : "had less room for an answer in model.max_context_width than model.objective.max_new_tokens");
}

Question question_of_row(std::vector<int32_t> ids, std::string_view record) {
  constexpr size_t kLongestQuote = 80;
  Json stored = Json::parse(record);
  Question question{.record = std::move(stored.at("record")),
                    .prompt = std::move(stored.at("prompt")),
                    .encoded = {std::move(ids), stored.at("chat")}};
  for (const Json& reference : stored.at("references"))
    question.references.push_back(reference.is_string() ? reference : "");
  std::string start = last_message(question).substr(0, kLongestQuote);
  question.where = fmt::format("the prompt `{}`", printable(take_whole_characters(start, /*is_end=*/false)));
  return question;
}

}  // namespace braise
