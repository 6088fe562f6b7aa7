// Decides whether a model is asked through its chat template, and streams one answer at a time.
#include "agent/answers/conversation.h"

#include <algorithm>

#include "base/strings.h"
#include "data/plain_text.h"
#include "data/readers/names.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/tokens/token_shards.h"
#include "image/image.h"
#include "text/chat/chat_input.h"

namespace braise {
namespace {

// Chats and pairs leave their prompts unlearned, which plain text never does. But that may be rendered chats.
bool was_trained_on_plain_text(const SavedModel& model, const TextModel& tokenizer) {
  const std::string& folder = model.job.data.train_shards;
  if (!model.is_from_training || !fs::exists(folder)) return false;
  const Row row = TokenShards(folder).row(0);
  return std::cmp_less_equal(std::ranges::count(row.targets, kNoTarget), row.document_lengths.size()) &&
         !is_rendered_chat(tokenizer.decode(row.ids, false), tokenizer);
}

}  // namespace

Respondent::Respondent(const SavedModel& model, std::optional<bool> chat,
                       const std::optional<std::string>& system)
    : job(model.job) {
  if (job.data.tokenizer.empty())
    refuse("{} has no tokenizer; name a tokenizer with --tokenizer", display_path(model.folder));
  tokenizer = load_tokenizer(job);
  style = {.chat = chat.value_or(true), .separator = chat ? "" : pair_separator(job), .system = system};
  if (!chat && !system)
    style.chat = tokenizer->has_chat_template() && !was_trained_on_plain_text(model, *tokenizer) &&
                 style.separator.empty();
  if (style.chat && !tokenizer->has_chat_template())
    refuse("{} has no chat template; leave out --chat and --system", display_path(model.folder));
  if (find_invalid_utf8(system.value_or("")) != std::string::npos) refuse("the prompt is not UTF-8 text");
}

Question question_of(const std::string& text, const std::vector<std::string>& image_paths,
                     const Respondent& model, const Json& earlier_turns) {
  if (find_invalid_utf8(text) != std::string::npos) refuse("the prompt is not UTF-8 text");
  if (!model.job.model.architecture.vision && !image_paths.empty())
    refuse("Braise gives this model only text; leave out --image");
  Question question{.prompt = earlier_turns};
  for (const std::string& path : image_paths) {
    const std::string& bytes = question.images.emplace_back(read_file(path, kMaxImageBytes));
    if (const std::string damage = refusal_of([&] { decode_image(bytes); }); !damage.empty())
      refuse("the image {} {}", display_path(path), damage);
  }
  // They belong to the first turn.
  Json parts(earlier_turns.empty() && model.style.chat ? image_paths.size() : 0, Json{{"type", "image"}});
  parts.push_back({{"type", "text"}, {"text", text}});
  question.prompt.push_back({{"role", "user"}, {"content", parts.size() == 1 ? Json(text) : parts}});
  question.encoded =
      encode_prompt({question.prompt}, image_paths.size(), model.style, *model.tokenizer, model.job);
  check_fits_context(question.encoded, model.job);
  return question;
}

std::string_view without_empty_thought(std::string_view text, bool is_whole) {
  const auto after = [](std::string_view rest, size_t bytes) {
    return rest.substr(std::min(rest.size(), rest.find_first_not_of(kWhitespace, bytes)));
  };
  std::string_view rest = after(text, 0);
  if (!is_whole && kThinkOpen.starts_with(rest)) return "";
  if (rest.starts_with(kThinkOpen)) rest = after(rest, kThinkOpen.size());
  if (rest.starts_with(kThinkClose)) return after(rest, kThinkClose.size());
  return !is_whole && kThinkClose.starts_with(rest) ? "" : text;
}

Conversation::Conversation(const Respondent& model, const AnswerSettings& settings)
    : model_(model),
      settings_(settings),
      engine_(model.job, {.arguments = {"generate"},
                          .more_input = [this] { return std::exchange(unsent_, {}); },
                          .on_event =
                              [this](const Json& event) {
                                if (on_event_) on_event_(event);
                              }}) {}

Answer Conversation::ask(const Question& question, const std::function<void(const std::string&)>& on_text) {
  Json request = settings_.request(*model_.tokenizer);
  request.update({{"ids", question.encoded.ids}, {"record", turn_++}, {"images", Json::array()}});
  const ScratchFolder images;
  for (const std::string& bytes : question.images) {
    const fs::path file = images.path() / std::to_string(request["images"].size());
    write_file(file, bytes);
    request["images"].push_back(file.string());
  }
  unsent_ = json_text(request) + "\n";

  Answer answer;
  AnswerDecoder decoder(*model_.tokenizer, question.encoded);
  size_t shown = 0;
  on_event_ = [&](const Json& event) {
    std::string text;
    if (event["event"] == "token") text = decoder.add(answer.ids.emplace_back(event.at("id")));
    if (event["event"] == "generated") {
      answer.reason = event.at("reason");
      text = decoder.finish();
    }
    answer.text += text;
    const std::string_view visible = without_empty_thought(answer.text, !answer.reason.empty());
    if (visible.size() > shown) on_text(std::string(visible.substr(std::exchange(shown, visible.size()))));
  };
  while (answer.reason.empty()) engine_.watch(std::chrono::milliseconds(20));
  on_event_ = nullptr;
  return answer;
}

}  // namespace braise
