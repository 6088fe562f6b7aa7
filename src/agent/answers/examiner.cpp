// Answers the engine's `serving` and `sampling` events, as docs/engine.md describes.
#include "agent/answers/examiner.h"

#include <algorithm>

#include "base/strings.h"
#include "base/terminal.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/model_folder.h"
#include "rewards/estimates.h"
#include "text/unicode.h"

namespace braise {
namespace {

constexpr int64_t kSamples = 3;
constexpr int64_t kSampleTokens = 64;
constexpr size_t kLongestSampleText = 600;
// While answers still come, the engine's events must not pile up. After that only the scorer has news.
constexpr auto kWaitBetweenAnswers = std::chrono::milliseconds(1);
constexpr auto kWaitForTheLast = std::chrono::milliseconds(250);

std::string shortened(std::string text) {
  if (text.size() <= kLongestSampleText) return text;
  text.resize(kLongestSampleText);
  return take_whole_characters(text, /*is_end=*/false) + "...";
}

}  // namespace

Examiner::Examiner(Job job, std::map<std::string, std::string> environment)
    : job_(std::move(job)), environment_(std::move(environment)) {
  if (job_.objective.grpo) {
    tokenizer_ = load_tokenizer(job_);
    check_training_prompts(job_, *tokenizer_);
  }
  const std::optional<RewardSpec>& reward = job_.validation.reward;
  // With sharded weights each token costs a gather of the whole model, which a mere sample does not repay.
  const bool wants_samples = !job_.model.weights_dir.empty() && job_.parallel.world() == 1;
  const auto read = [&] {
    if (job_.validation.share == 0 || job_.data.validation_shards.empty() || job_.data.tokenizer.empty())
      return;
    // The model is asked as its export will be, whose template may have other defaults.
    if (!tokenizer_ && job_.data.tokenizer != "bytes" && has_tokenizer(job_.model.assets_dir))
      use_exported_tokenizer(job_, job_.model.assets_dir);
    if (!tokenizer_) tokenizer_ = load_tokenizer(job_);
    questions_ = recall_validation_questions(
        {job_, *tokenizer_, style_in_training(job_, *tokenizer_), reward && reward->is_by_choice()},
        reward ? job_.validation.max_answers : kSamples);
  };
  if (!reward) {
    if (wants_samples) refusal_of(read);
    return;
  }
  read();
  // GRPO needs its reward for training, whether or not any prompt could be held out.
  if (questions_.empty() && !job_.objective.grpo)
    refuse(
        "model.objective.reward needs held-out chats or pairs, and there are none; name some in "
        "model.data.val_dir");
  check_can_score(*reward, questions_);
}

void Examiner::reset() {
  if (answering_ || rollouts_) scorer_.reset();
  rollouts_.reset();
  answering_.reset();
  failure_.clear();
}

void Examiner::on_event(const Json& event) {
  const Json& kind = event.at("event");
  if (kind == "sampling") {
    start_scorer();
    rollouts_.emplace(event, job_.objective.grpo.value(), *tokenizer_);
  }
  if (kind == "sampled") rollouts_.value().add(event, scorer_.get());
  if (kind != "serving") {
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
  start_scorer();
  answering_.emplace(questions_, *tokenizer_, settings, [this](const Question& question, Answer& answer) {
    show_status(fmt::format("Validating: {} of {} answered", answering_->answered(),
                            count_of(std::ssize(questions_), "record")));
    if (!scorer_) return;
    scorer_->submit(question, answer.text, {[&answer](double reward) { answer.reward = reward; }});
  });
}

void Examiner::start_scorer() {
  const RewardSpec& reward =
      job_.objective.grpo ? job_.objective.grpo->reward : job_.validation.reward.value();
  if (!scorer_) failure_ = refusal_of([&] { scorer_ = make_scorer(reward, environment_); });
}

// True also once it has failed.
bool Examiner::wait_for_scorer(bool all_submitted) {
  try {
    return !scorer_ || scorer_->wait(all_submitted ? kWaitForTheLast : kWaitBetweenAnswers, all_submitted);
  } catch (const RewardFailure& failure) {
    failure_ = failure.what();
    scorer_.reset();  // Its next use starts it again.
    return true;
  }
}

// A scorer's time is bounded, so an empty line keeps a slow one from looking like a hung job.
std::string Examiner::reply_to_rollouts() {
  const bool has_all = rollouts_.value().has_all_answers();
  const bool is_scored = wait_for_scorer(has_all);
  if (!has_all || !is_scored) return has_all ? "\n" : "";
  const Json reply =
      failure_.empty() ? rollouts_.value().reply() : Json{{"error", std::exchange(failure_, {})}};
  rollouts_.reset();
  return json_text(reply) + "\n";
}

std::string Examiner::more_input() {
  if (rollouts_) return reply_to_rollouts();
  if (!answering_) return "";
  const bool is_scored = !scores_ || wait_for_scorer(answering_->is_done());
  if (!answering_->is_done()) return answering_->next_request();
  if (!is_scored) return "\n";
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
    samples.push_back(
        {{"prompt", shortened(last_message(question))},
         {"reference", shortened(question.references.empty() ? "" : question.references.front())},
         {"answer", shortened(answer.text + (answer.reason == "length" ? "..." : ""))}});
  }
  return {{"samples", samples}};
}

}  // namespace braise
