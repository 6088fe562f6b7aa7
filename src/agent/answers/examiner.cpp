// Answers the engine's `serving` events, as docs/engine.md describes.
#include "agent/answers/examiner.h"

#include <algorithm>

#include "base/strings.h"
#include "base/terminal.h"
#include "data/vocabulary/job_tokenizer.h"
#include "rewards/estimates.h"
#include "text/unicode.h"

namespace braise {
namespace {

constexpr int64_t kSamples = 3;
constexpr int64_t kSampleTokens = 64;
constexpr size_t kLongestSampleText = 600;
constexpr auto kMoment = std::chrono::milliseconds(5);

std::string shortened(std::string text) {
  if (text.size() <= kLongestSampleText) return text;
  text.resize(kLongestSampleText);
  return take_whole_characters(text, /*is_end=*/false) + "...";
}

}  // namespace

Examiner::Examiner(Job job, std::map<std::string, std::string> environment)
    : job_(std::move(job)), environment_(std::move(environment)) {
  const std::optional<RewardSpec>& reward = job_.validation.reward;
  // With sharded weights each token costs a gather of the whole model, which a mere sample does not repay.
  const bool wants_samples = !job_.model.weights_dir.empty() && job_.parallel.world() == 1;
  const auto read = [&] {
    if (job_.validation.share == 0 || job_.data.validation_shards.empty() || job_.data.tokenizer.empty())
      return;
    tokenizer_ = load_tokenizer(job_);
    questions_ = read_validation_questions(
        {job_, *tokenizer_, style_in_training(job_, *tokenizer_), reward && reward->preset == "choice"},
        reward ? job_.validation.max_answers : kSamples);
  };
  if (!reward) {
    if (wants_samples) refusal_of(read);
    return;
  }
  read();
  if (questions_.empty())
    refuse(
        "model.objective.reward needs held-out chats or pairs, and there are none; name some in "
        "model.data.val_dir");
  check_can_score(*reward, questions_);
}

void Examiner::reset() {
  if (answering_) scorer_.reset();
  answering_.reset();
  failure_.clear();
}

void Examiner::on_event(const Json& event) {
  if (event.at("event") != "serving") {
    if (answering_) answering_->on_event(event);
    return;
  }
  scores_ = event.at("wants") == "reward";
  AnswerSettings settings{.max_new_tokens = job_.validation.max_new_tokens, .temperature = 0};
  if (!scores_) {
    settings.max_new_tokens = std::min(settings.max_new_tokens, kSampleTokens);
    answering_.emplace(std::span(questions_).first(std::min(kSamples, std::ssize(questions_))), *tokenizer_,
                       settings);
    return;
  }
  if (!scorer_)
    failure_ = refusal_of([&] { scorer_ = make_scorer(job_.validation.reward.value(), environment_); });
  answering_.emplace(questions_, *tokenizer_, settings, [this](const Question& question, Answer& answer) {
    show_status(fmt::format("Validating: {} of {} answered", answering_->answered(),
                            count_of(std::ssize(questions_), "record")));
    if (!scorer_) return;
    scorer_->submit(question, answer.text, [this, &answer](double reward) {
      answer.reward = reward;
      has_news_ = true;
    });
  });
}

std::string Examiner::more_input() {
  if (!answering_) return "";
  bool is_scored = true;
  try {
    if (scores_ && scorer_)
      is_scored = scorer_->wait(answering_->is_done() ? 20 * kMoment : kMoment, answering_->is_done());
  } catch (const RewardFailure& failure) {
    failure_ = failure.what();
    scorer_.reset();  // The next validation starts it again.
  }
  if (!answering_->is_done()) return answering_->next_request();
  // A slow reward must not look like a hung job.
  if (!is_scored) return std::exchange(has_news_, false) ? "\n" : "";
  const Json found = !failure_.empty() ? Json{{"error", std::exchange(failure_, {})}}
                     : scores_         ? rewards_found()
                                       : samples_found();
  answering_.reset();
  clear_status();
  return json_text({{"done", found}}) + "\n";
}

Json Examiner::rewards_found() const {
  const Answering& answering = answering_.value();
  const Estimate estimate = estimate_mean(answering.rewards());
  return {{"val_reward", estimate.mean},
          {"val_reward_interval", {estimate.low, estimate.high}},
          {"val_records", questions_.size()},
          {"val_cut_off", std::ranges::count(answering.answers(), "length", &Answer::reason)}};
}

Json Examiner::samples_found() const {
  Json samples = Json::array();
  for (const Answer& answer : answering_.value().answers()) {
    const Question& question = questions_[samples.size()];
    const Json& asked = question.prompt.is_array() ? question.prompt.back()["content"] : question.prompt;
    samples.push_back(
        {{"prompt", shortened(asked)},
         {"reference", shortened(question.references.empty() ? "" : question.references.front())},
         {"answer", shortened(answer.text + (answer.reason == "length" ? "..." : ""))}});
  }
  return {{"samples", samples}};
}

}  // namespace braise
