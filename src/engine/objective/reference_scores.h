// What the reference makes of each pair. It is found before training, so that the two models are never held
// together.
#pragma once

#include <array>
#include <unordered_map>

#include "engine/batch/rows.h"
#include "engine/objective/frozen_model.h"

namespace braise {

// All ranks make the same calls, and each then has every score.
class ReferenceScores {
 public:
  using OfPair = std::array<double, 2>;  // The log-probabilities of the chosen and the rejected answer.

  // Scores the pairs that the run will train and validate on, if its objective needs that. The run's folder
  // keeps them for later launches. False if it left off because some rank `should_stop`.
  bool score_run(const Job& job, const ComputeTarget& target, const TrainingRows& rows,
                 const std::function<bool()>& should_stop);

  // Only the held-out pairs, and nothing is kept on disk.
  void score_validation(const Job& job, const ComputeTarget& target);

  const OfPair& of(const Row& pair) const;

 private:
  using LoadModel = std::function<Model&()>;

  // False if all were known.
  bool add(const RowSource& rows, const Job& job, const LoadModel& model, bool as_in_training);
  void add_validation(const Job& job, const LoadModel& model);
  void read(const Job& job, const Mesh& mesh);
  void write(const Job& job, const Mesh& mesh) const;

  std::unordered_map<uint64_t, OfPair> scores_;  // By a hash of the row, so that no order of rows matters.
};

}  // namespace braise
