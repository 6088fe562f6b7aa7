// Scores answers by any kind of reward, without ever waiting long.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>

#include "data/questions/question.h"
#include "job/reward.h"

namespace braise {

// A reward has died, hung or replied with nonsense. The message names it.
class RewardFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

using Variables = std::map<std::string, std::string>;

class Scorer {
 public:
  // One of the two is called, during submit() or a later wait().
  struct Receiver {
    std::function<void(double)> on_reward;
    // For one answer that a server would not score, even when asked again.
    std::function<void(const std::string& cause)> on_failure = [](const std::string& cause) {
      throw RewardFailure(cause);
    };
  };

  virtual ~Scorer() = default;

  virtual void submit(const Question& question, const std::string& answer, Receiver receiver) = 0;

  // Works for at most `time`, and returns whether all have been received. A command's time limit runs only
  // once `all_submitted`. Throws RewardFailure, after which the scorer is of no use. SIGPIPE must be ignored.
  virtual bool wait(std::chrono::milliseconds /*time*/, bool /*all_submitted*/) { return true; }

  // Nothing more will ever be submitted.
  virtual void close() {}
};

// A command starts now, with `environment` added to ours. Refuses a reward that lacks its program or
// credentials.
std::unique_ptr<Scorer> make_scorer(const RewardSpec& reward, const Variables& environment);

// Each makes the scorer of one part.
using MakeScorer = std::unique_ptr<Scorer>(const RewardPart& part, const RewardSpec& reward,
                                           const Variables& environment);
MakeScorer make_command_scorer, make_remote_scorer;

// Refuses, by its place, a question that the reward cannot score.
void check_can_score(const RewardSpec& reward, std::span<const Question> questions);

// What a command or an address is sent for one answer.
Json reward_request(int64_t id, const Question& question, const std::string& answer);

// Nothing unless `value` is a finite number, false or true.
std::optional<double> as_reward(const Json& value);

}  // namespace braise
