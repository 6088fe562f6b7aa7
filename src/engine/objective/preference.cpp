// The losses on pairs of a chosen and a rejected answer, each a mean over the step's pairs.
#include <ATen/ATen.h>

#include <algorithm>

#include "engine/objective/objective.h"
#include "engine/objective/reference_scores.h"

namespace braise {
namespace {

// Each is [pairs, 2], with the chosen answer first.
struct Answers {
  Tensor scores;  // The sum of the log-probabilities, less the reference's if there is one.
  Tensor lengths;
};

Tensor gap(const Tensor& sides) {
  return sides.select(1, 0) - sides.select(1, 1);
}

Tensor logistic_loss(const Tensor& margin, double smoothing) {
  return -(1 - smoothing) * at::log_sigmoid(margin) - smoothing * at::log_sigmoid(-margin);
}

Tensor dpo(const Answers& answers, const ObjectiveSpec& spec) {
  return logistic_loss(spec.beta * gap(answers.scores), spec.label_smoothing);
}

Tensor ipo(const Answers& answers, const ObjectiveSpec& spec) {
  return (gap(answers.scores / answers.lengths) - 1 / (2 * spec.beta)).square();
}

Tensor simpo(const Answers& answers, const ObjectiveSpec& spec) {
  return logistic_loss(spec.beta * gap(answers.scores / answers.lengths) - spec.simpo_gamma,
                       spec.label_smoothing);
}

// An answer that is certain, to rounding, would have infinite odds.
Tensor orpo(const Answers& answers, const ObjectiveSpec& spec) {
  const Tensor mean = (answers.scores / answers.lengths).clamp_max(-1e-9);
  return spec.beta * logistic_loss(gap(mean - (-mean.expm1()).log()), 0);
}

class Preference : public Objective {
 public:
  explicit Preference(const ObjectiveContext& context)
      : spec_(context.job.objective), reference_(context.reference) {}

  RowSource step_rows(Model& model, RowSource data, int64_t /*completed_steps*/) override {
    return validation_rows(model, std::move(data));
  }

  RowSource validation_rows(Model& /*model*/, RowSource data) override {
    RowSource rows{[this, data](int64_t position) { return with_targets_of_nll(data.read(position)); },
                   data.positions, [this, data](int64_t position) { return values_of(data.read(position)); }};
    pairs_ = static_cast<double>(data.positions.size());
    chosen_targets_ = 0;
    for (int64_t position = rows.positions.begin; spec_.nll_weight > 0 && position < rows.positions.end;
         ++position)
      chosen_targets_ += static_cast<double>(targets_of_pair(rows.read(position))[0]);
    return rows;
  }

  double denominator(const TokenCounts& /*counts*/) const override { return pairs_; }

  std::vector<Tensor> terms(const Tensor& log_probabilities, const MicroBatch& batch) const override {
    const auto by_answer = [&](const Tensor& values) { return sum_by_document(values, batch).view({-1, 2}); };
    const Tensor& in_answer = batch.values.at("in_answer");
    Answers answers{by_answer(log_probabilities * in_answer), by_answer(in_answer)};
    if (spec_.has_reference()) answers.scores = answers.scores - batch.values.at("reference").view({-1, 2});
    const auto pair_loss = spec_.name == ObjectiveKind::kDpo     ? dpo
                           : spec_.name == ObjectiveKind::kIpo   ? ipo
                           : spec_.name == ObjectiveKind::kSimpo ? simpo
                                                                 : orpo;
    Tensor loss = pair_loss(answers, spec_);
    // The NLL is a mean over the whole step's chosen tokens.
    if (spec_.nll_weight > 0)
      loss = loss - by_answer(log_probabilities).select(1, 0) * (spec_.nll_weight * pairs_ / chosen_targets_);
    const Tensor rewards =
        spec_.beta * (spec_.has_reference() ? answers.scores : answers.scores / answers.lengths);
    // A tie counts as half right, so a model that equals its reference scores as chance does.
    return {loss, rewards.select(1, 0), rewards.select(1, 1), (gap(rewards).sign() + 1) / 2};
  }

  int64_t figures() const override { return 3; }

  Json metrics(std::span<const double> sums) const override {
    return {{"accuracy", sums[2] / pairs_},
            {"margin", (sums[0] - sums[1]) / pairs_},
            {"chosen_reward", sums[0] / pairs_},
            {"rejected_reward", sums[1] / pairs_}};
  }

 private:
  // ORPO's NLL also covers the chosen answer's prompt.
  Row with_targets_of_nll(Row pair) const {
    const size_t prompt = prompt_targets(pair);
    for (size_t at = 0; at < prompt; ++at) pair.targets[at] = pair.ids[at + 1];
    return pair;
  }

  size_t prompt_targets(const Row& pair) const {
    if (spec_.name != ObjectiveKind::kOrpo) return 0;
    return std::ranges::find_if(pair.targets, [](int32_t target) { return target != kNoTarget; }) -
           pair.targets.begin();
  }

  RowValues values_of(const Row& pair) const {
    const auto [chosen, rejected] = targets_of_pair(pair);
    RowValues values;
    std::vector<double>& in_answer = values["in_answer"];
    in_answer.resize(prompt_targets(pair), 0);
    in_answer.resize(in_answer.size() + chosen + rejected, 1);
    if (spec_.has_reference())
      std::ranges::copy(reference_->of(pair), std::back_inserter(values["reference"]));
    return values;
  }

  const ObjectiveSpec& spec_;
  const ReferenceScores* reference_;
  double pairs_ = 1, chosen_targets_ = 0;  // Of the latest rows.
};

}  // namespace

std::unique_ptr<Objective> make_preference(const ObjectiveContext& context) {
  return std::make_unique<Preference>(context);
}

}  // namespace braise
