#pragma once

#include "kernels/kernels.h"

// Attention through the fastest of LibTorch's GPU kernels that takes the problem. The choice depends only on
// the arguments, so backward finds the log-sum-exp in the layout that it expects.
namespace braise::cuda {

struct AttentionProblem {
  const Tensor& query;
  const Tensor& key;
  const Tensor& value;
  const Documents& documents;
  int64_t window;
  bool deterministic;
};

Attended attention(const AttentionProblem& problem);
AttentionGradients attention_backward(const AttentionProblem& problem, const Tensor& gradient,
                                      const Attended& attended);

}  // namespace braise::cuda
