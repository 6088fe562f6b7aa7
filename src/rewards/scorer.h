// Scores answers by a preset or by the user's command, without ever waiting long.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>

#include "data/questions/question.h"
#include "job/reward.h"

namespace braise {

// A reward command has died, hung or replied with nonsense. The message names it.
class RewardFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Scorer {
 public:
  using OnReward = std::function<void(double)>;

  virtual ~Scorer() = default;

  // `on_reward` is called now, or during a later wait().
  virtual void submit(const Question& question, const std::string& answer, OnReward on_reward) = 0;

  // Works for at most `time`, and returns whether all have their reward. The command's time limit runs only
  // once `all_submitted`. Throws RewardFailure, after which the scorer is of no use. SIGPIPE must be ignored.
  virtual bool wait(std::chrono::milliseconds /*time*/, bool /*all_submitted*/) { return true; }

  // Nothing more will ever be submitted.
  virtual void close() {}
};

// A command starts now, with `environment` added to ours. Refuses one that is not there.
std::unique_ptr<Scorer> make_scorer(const RewardSpec& reward,
                                    const std::map<std::string, std::string>& environment);

// Refuses, by its place, a question that the reward cannot score.
void check_can_score(const RewardSpec& reward, std::span<const Question> questions);

}  // namespace braise
