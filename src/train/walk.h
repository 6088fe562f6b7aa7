#pragma once

#include <functional>

#include "model/model.h"

// The engine drives the blocks; there are no hooks. Whatever happens between two blocks is a statement here.
namespace braise {

// Keeps nothing for backward. Returns the head's outputs.
Tensors walk_forward(const Model& model, const Pass& pass);

// Forward, then backward, adding to the weights' gradients. Returns the summed loss, an fp64 scalar on the
// device. `between` runs when forward is done.
Tensor walk_forward_and_backward(const Model& model, Pass pass, const ComputeSpec& compute,
                                 const std::function<void()>& between);

}  // namespace braise
