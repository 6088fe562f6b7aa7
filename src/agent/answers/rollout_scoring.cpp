// Turns sampled ids into text for the scorer, and counts the answers that get no reward.
#include "agent/answers/rollout_scoring.h"

#include "base/strings.h"
#include "base/terminal.h"
#include "data/questions/prompt_row.h"
#include "formats/tokens/shard_mix.h"

namespace braise {
namespace {

void check_rows(const TokenShards& shards, const RewardSpec& reward) {
  if (const ShardMix* mix = shards.mix()) {
    for (size_t source = 0; source < mix->sources().size(); ++source) check_rows(mix->shards(source), reward);
    return;
  }
  for (int64_t index = 0; index < shards.rows(); ++index)
    check_can_score(reward, std::array{question_of_row({}, shards.row(index).record)});
}

}  // namespace

RolloutScoring::RolloutScoring(const Json& event, const GrpoSpec& spec, const TextModel& tokenizer)
    : spec_(spec), tokenizer_(tokenizer) {
  for (const Json& prompt : event.at("prompts"))
    questions_.push_back(question_of_row(prompt.at("ids"), prompt.at("record").get<std::string>()));
  rewards_.resize(questions_.size() * spec.samples);
}

void RolloutScoring::add(const Json& event, Scorer* scorer) {
  ++answers_;
  if (scorer == nullptr) return;
  const size_t index = event.at("index");
  const Question& question = questions_.at(index / spec_.samples);
  const auto on_failure = [this](const std::string& cause) {
    if (failures_++ == 0) first_failure_ = cause;
    if (static_cast<double>(failures_) <= spec_.max_failed_rewards * static_cast<double>(rewards_.size()))
      return;
    throw RewardFailure(fmt::format(
        "{}\nMore than {:g}% of a batch's answers have no reward (model.objective.max_failed_rewards)",
        first_failure_, 100 * spec_.max_failed_rewards));
  };
  scorer->submit(question, text_of_answer(event.at("ids"), question.encoded, tokenizer_),
                 {[this, index](double reward) { rewards_[index] = reward; }, on_failure});
}

Json RolloutScoring::reply() const {
  if (failures_ > 0)
    print_warning(fmt::format("leaving out {} for want of a reward. The first: {}",
                              count_of(failures_, "answer"), first_failure_));
  return {{"rewards", rewards_}};
}

void check_training_prompts(const Job& job, const TextModel& tokenizer) {
  const RewardSpec& reward = job.objective.grpo.value().reward;
  if (std::ranges::all_of(reward.parts, [](const RewardPart& part) { return part.preset.empty(); })) return;
  const std::string refusal = refusal_of([&] { check_rows(TokenShards(job.data.train_shards), reward); });
  if (refusal.empty()) return;
  // Only the files know the record's line.
  for (const std::string& path : job.data.train) {
    const auto read = [&] {
      return read_questions(
          path,
          {.job = job, .tokenizer = tokenizer, .style = style_in_training(job, tokenizer), .filters = true},
          job.data.max_records);
    };
    check_can_score(reward, unless_refused(read).value_or(std::vector<Question>()));
  }
  throw InputError(refusal);
}

}  // namespace braise
