// Models that only score: a job's guide, or its own starting weights.
#pragma once

#include "engine/batch/row_share.h"

namespace braise {

// The guide if the job has one, and otherwise the job's model as it was before its first step. It lies over
// the same mesh, and is sharded alike.
class FrozenModel {
 public:
  FrozenModel(const Job& job, const ComputeTarget& target);

  Model& model() { return model_; }

 private:
  Job job_;
  Model model_;
};

// The same starting model, without a second copy of what does not train: it keeps this rank's shard of the
// trained weights, and lends them to the model in training.
class StartingWeights {
 public:
  StartingWeights(const Job& job, Model& model);

  // Calls `use` while the model holds them.
  void lend(Model& model, const std::function<void()>& use);

 private:
  void swap(Model& model);

  std::vector<Tensor> shards_;  // Of each unit, in the compute type. Undefined if it does not train.
};

// The log-probability of each row's targets, on every rank. With `as_in_training` the rows are cut into the
// micro-batches of a step, so that equal weights give the bits that the step gets.
std::vector<std::vector<float>> score_targets(Model& model, const Job& job, const RowSource& rows,
                                              bool as_in_training);

}  // namespace braise
