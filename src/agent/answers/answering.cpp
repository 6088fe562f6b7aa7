// Asks some thousand questions at a time, and decodes each answer as it ends.
#include "agent/answers/answering.h"

#include <algorithm>

namespace braise {
namespace {

// A request is cut off once it has so many. The batch drains between two, which then costs little.
constexpr size_t kTokensInARequest = size_t{1} << 20;

}  // namespace

Json AnswerSettings::request(const TextModel& tokenizer) const {
  return {{"samples", samples},
          {"max_new_tokens", max_new_tokens},
          {"temperature", temperature},
          {"top_k", top_k},
          {"top_p", top_p},
          {"seed", seed},
          {"batch_size", batch_size},
          {"stop_ids", tokenizer.stop_ids()}};
}

Answering::Answering(std::span<const Question> questions, const TextModel& tokenizer,
                     const AnswerSettings& settings, OnAnswer on_answer)
    : questions_(questions), tokenizer_(tokenizer), settings_(settings), on_answer_(std::move(on_answer)) {
  if (!questions.empty() && !questions.front().choices.empty()) settings_.samples = 1;
  answers_.resize(questions.size() * settings_.samples);
}

Json Answering::prompt_of(size_t index) {
  Json prompt = {{"ids", questions_[index].encoded.ids}, {"record", index}};
  for (const std::string& bytes : questions_[index].images) {
    if (!images_) images_.emplace();
    const fs::path file = images_->path() / fmt::format("{}-{}", index, prompt["images"].size());
    write_file(file, bytes);
    prompt["images"].push_back(file.string());
  }
  return prompt;
}

std::string Answering::next_request() {
  if (is_waiting_ || asked_ == questions_.size()) return "";
  is_waiting_ = true;
  first_ = asked_;
  images_.reset();
  Json request = settings_.request(tokenizer_);
  // Images are held whole in the engine's memory, so their bytes count too.
  for (size_t size = 0; asked_ < questions_.size() && size < kTokensInARequest; ++asked_) {
    const Question& question = questions_[asked_];
    const Json prompt = prompt_of(asked_);
    size += question.encoded.ids.size() * std::max<size_t>(1, question.choices.size());
    for (const std::string& image : question.images) size += image.size() / 256;
    if (question.choices.empty()) request["prompts"].push_back(prompt);
    for (const Choice& choice : question.choices) {
      Json whole = prompt;
      whole["first"] = question.encoded.ids.size();
      for (const int32_t id : choice.ids) whole["ids"].push_back(id);
      request["continuations"].push_back(std::move(whole));
    }
  }
  return json_text(request) + "\n";
}

void Answering::on_event(const Json& event) {
  const Json& kind = event.at("event");
  if (kind == "answer") {
    const size_t index = first_ * settings_.samples + event.at("index").get<size_t>();
    const std::vector<int32_t> ids = event.at("ids");
    deliver(index, ids, text_of_answer(ids, questions_[index / settings_.samples].encoded, tokenizer_),
            event.at("reason"));
  } else if (kind == "likelihoods") {
    const std::vector<double> values = event.at("values");
    auto own = values.begin();
    for (size_t index = first_; index < asked_; ++index) {
      const std::vector<Choice>& choices = questions_[index].choices;
      const Choice& likeliest = choices[std::max_element(own, own + std::ssize(choices)) - own];
      deliver(index, likeliest.ids, likeliest.text, "choice");
      own += std::ssize(choices);
    }
  }
  if (kind == "answered" || kind == "likelihoods") is_waiting_ = false;
}

void Answering::deliver(size_t index, std::vector<int32_t> ids, std::string text, std::string reason) {
  answers_.at(index) = {std::move(ids), std::move(text), std::move(reason)};
  ++answered_;
  if (on_answer_) on_answer_(questions_[index / settings_.samples], answers_[index]);
}

std::vector<double> Answering::rewards() const {
  std::vector<double> means(questions_.size());
  for (size_t index = 0; index < answers_.size(); ++index)
    means[index / settings_.samples] += answers_[index].reward.value();
  for (double& mean : means) mean /= static_cast<double>(settings_.samples);
  return means;
}

}  // namespace braise
