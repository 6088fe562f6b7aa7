// Node 0's part in a training engine's answers: it asks the held-out prompts, and scores those answers and
// GRPO's.
#pragma once

#include "agent/answers/answering.h"
#include "agent/answers/rollout_scoring.h"

namespace braise {

class Examiner {
 public:
  // Reads the prompts of a job whose data is prepared. With a reward it refuses records that cannot be
  // scored. Without one it is only after a few sample answers, and does without what it cannot read.
  Examiner(Job job, std::map<std::string, std::string> environment);

  bool has_prompts() const { return !questions_.empty(); }

  void on_event(const Json& event);
  // For the engine's standard input. It waits no more than a moment.
  std::string more_input();
  // Forgets what an engine that has ended was in the middle of.
  void reset();

 private:
  void start_scorer();
  bool wait_for_scorer(bool all_submitted);
  std::string reply_to_rollouts();
  Json rewards_found() const;
  Json samples_found() const;

  Job job_;
  std::map<std::string, std::string> environment_;
  std::unique_ptr<const TextModel> tokenizer_;
  std::vector<Question> questions_;
  std::optional<Answering> answering_;
  std::optional<RolloutScoring> rollouts_;
  std::unique_ptr<Scorer> scorer_;  // It holds references into those two.
  bool scores_ = false;
  std::string failure_;
};

}  // namespace braise
