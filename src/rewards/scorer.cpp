// Adds up the parts of a reward, and scores the presets among them.
#include "rewards/scorer.h"

#include <cmath>
#include <numeric>

#include "base/hash.h"
#include "rewards/presets.h"

namespace braise {
namespace {

class PresetScorer : public Scorer {
 public:
  explicit PresetScorer(std::string preset) : preset_(std::move(preset)) {}

  void submit(const Question& question, const std::string& answer, Receiver receiver) override {
    const bool right =
        preset_ == kStandInReward ? hash_hex(answer).front() < '8' : is_right(preset_, answer, question);
    receiver.on_reward(right ? 1 : 0);
  }

 private:
  std::string preset_;
};

class SumScorer : public Scorer {
 public:
  SumScorer(const RewardSpec& reward, const Variables& environment) {
    for (const RewardPart& part : reward.parts) {
      weights_.push_back(part.weight);
      parts_.push_back(!part.preset.empty()   ? std::make_unique<PresetScorer>(part.preset)
                       : part.command.empty() ? make_remote_scorer(part, reward, environment)
                                              : make_command_scorer(part, reward, environment));
    }
  }

  void submit(const Question& question, const std::string& answer, Receiver receiver) override {
    const auto sum = std::make_shared<Sum>(std::move(receiver), weights_, parts_.size());
    for (size_t part = 0; part < parts_.size(); ++part) {
      parts_[part]->submit(question, answer,
                           {[sum, part](double reward) { sum->take(part, reward); },
                            [sum](const std::string& cause) { sum->give_up(cause); }});
    }
  }

  bool wait(std::chrono::milliseconds time, bool all_submitted) override {
    const auto each = std::max<std::chrono::milliseconds>(std::chrono::milliseconds(1), time / parts_.size());
    bool is_done = true;
    for (const auto& part : parts_) is_done &= part->wait(each, all_submitted);
    return is_done;
  }

  void close() override {
    for (const auto& part : parts_) part->close();
  }

 private:
  // The terms are added in the recipe's order, however they arrive, so the sum has the same bits each time.
  struct Sum {
    void take(size_t part, double reward) {
      terms[part] *= reward;
      if (--missing == 0) receiver.on_reward(std::accumulate(terms.begin(), terms.end(), 0.0));
    }

    void give_up(const std::string& cause) {
      if (!std::exchange(has_failed, true)) receiver.on_failure(cause);
    }

    Receiver receiver;
    std::vector<double> terms;  // Each starts as its weight.
    size_t missing;
    bool has_failed = false;
  };

  std::vector<double> weights_;
  std::vector<std::unique_ptr<Scorer>> parts_;
};

}  // namespace

std::unique_ptr<Scorer> make_scorer(const RewardSpec& reward, const Variables& environment) {
  return std::make_unique<SumScorer>(reward, environment);
}

void check_can_score(const RewardSpec& reward, std::span<const Question> questions) {
  for (const RewardPart& part : reward.parts) {
    if (part.preset.empty() || part.preset == kStandInReward) continue;
    for (const Question& question : questions) {
      if (const std::string obstacle = obstacle_to_scoring(part.preset, question); !obstacle.empty())
        refuse("{}: the reward `{}` cannot score this record, since {}", question.where, part.preset,
               obstacle);
    }
  }
}

Json reward_request(int64_t id, const Question& question, const std::string& answer) {
  return {{"id", id},
          {"prompt", question.prompt},
          {"completion", answer},
          {"record", without_binary(question.record)}};
}

std::optional<double> as_reward(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  return value.is_number() && std::isfinite(value.get<double>()) ? std::optional(value.get<double>())
                                                                 : std::nullopt;
}

}  // namespace braise
