// The rewards of one batch of GRPO's answers, which are scored while the engine samples on.
#pragma once

#include "rewards/scorer.h"

namespace braise {

class RolloutScoring {
 public:
  // `event` is the engine's `sampling`. The spec and the tokenizer must outlive it.
  RolloutScoring(const Json& event, const GrpoSpec& spec, const TextModel& tokenizer);

  // Takes a `sampled` event. `scorer` is null once it has failed, and must otherwise not outlive this.
  void add(const Json& event, Scorer* scorer);
  bool has_all_answers() const { return answers_ == std::ssize(rewards_); }

  // The line for the engine, once the scorer is done. It warns of answers that were left out.
  Json reply() const;

 private:
  const GrpoSpec& spec_;
  const TextModel& tokenizer_;
  std::vector<Question> questions_;
  std::vector<std::optional<double>> rewards_;
  int64_t answers_ = 0, failures_ = 0;
  std::string first_failure_;
};

// Refuses a job whose reward cannot score one of its training prompts.
void check_training_prompts(const Job& job, const TextModel& tokenizer);

}  // namespace braise
