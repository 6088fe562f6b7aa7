// The linear layer, which hides LoRA, NF4 and FP8 from the blocks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/adapters.h"
#include "engine/model/block.h"
#include "engine/model/dora.h"
#include "engine/model/fp8.h"
#include "engine/model/parameters.h"

namespace braise {

class RotaryTables;

// What the blocks of one model share.
struct ModelContext {
  const Job& job;
  ComputeTarget target;
  RotaryTables& rotary;
  Fp8Scaling* fp8 = nullptr;
  Tensor routing_totals;  // See Model::routing_totals().
};

// y = x W^T, plus the bias if the unit has one for this role. W is trained, frozen or NF4, the product may be
// FP8, and LoRA or DoRA may change some of W's tensors.
//
// Backward has two halves, because the second needs x: in between, the backward of whatever made x yields it
// again, so x is never saved.
class Linear {
 public:
  struct Backward {
    Tensor input_gradient;
    Tensor output_gradient;                  // Under FP8, cast and transposed.
    std::vector<Tensor> low_rank_gradients;  // LoRA: of x A^T, for each stack.
  };

  Linear(const Unit& unit, std::string role, const ModelContext& context);

  bool is_trained() const { return has_adapters() || weight_.is_trainable(); }
  bool has_adapters() const { return !stacks_.empty(); }

  Tensor forward(const Tensor& x, const Pass& pass, Tensors* saved) const;
  // Saves what forward() would. For LoRA that is only x A^T, so it computes no y. The first forward() has
  // already recorded x's abs-max for FP8.
  void recompute(const Tensor& x, const Pass& pass, Tensors& saved) const;
  Backward backward_input(const Tensor& output_gradient, const Pass& pass, Tensors& saved) const;
  void backward_weights(const Backward& backward, const Tensor& x, const Pass& pass) const;

  // Whether only FP8 products read x and the gradient of y in this pass. Whatever makes them may then cast
  // them itself, to these targets: forward() takes `plain` for x, and backward_weights() `transposed`.
  bool takes_casts(const Pass& pass) const {
    return uses_fp8(pass) && pass.routed == nullptr && !has_adapters() && !bias_;
  }
  Fp8Target input_target(int64_t tokens, Fp8Layout layout) const {
    return fp8_->input_target(tokens, layout);
  }
  Fp8Target gradient_target(int64_t tokens) const { return fp8_->gradient_target(tokens); }
  Backward backward_input(const Fp8Target& gradient) const;

 private:
  // LoRA on one of the stacked Hugging Face tensors.
  struct Adapter {
    Weight b;
    int64_t first_output;
    uint64_t dropout_key;
  };

  // The adapters of one size, whose A matrices are stacked. Only rank patterns make more than one stack.
  struct Stack {
    Weight a;
    AdapterSize size;
    std::vector<Adapter> adapters;
  };

  void add_adapters(const Unit& unit, const ModelContext& context);
  void multiply_by_nf4_(const Tensor& y, const Tensor& x, const RowGroups* groups, bool accumulate) const;
  std::string low_rank_name(size_t stack) const { return role_of_a(role_, stack); }
  bool uses_fp8(const Pass& pass) const { return fp8_ != nullptr && pass.training && fp8_->is_active(); }
  Lora lora(const Stack& stack, const Pass& pass, bool with_gradients) const;

  const Kernels& kernels_;
  at::TensorOptions options_;
  std::string role_;
  Weight weight_;
  // Where tensor parallelism divides the inputs, y is a partial sum, and only the first rank has a bias here.
  std::optional<Weight> bias_;
  Fp8Products* fp8_ = nullptr;
  std::vector<Stack> stacks_;
  std::optional<Dora> dora_;
  double dropout_ = 0;
  int64_t first_input_ = 0;  // Where this tensor-parallel rank's columns of x start.
};

}  // namespace braise
