#pragma once

#include "model/block.h"
#include "model/linear.h"

namespace braise {

// The rotary table on the device, grown as longer documents come.
class RotaryTable {
 public:
  RotaryTable(const Architecture& architecture, at::Device device)
      : architecture_(architecture), device_(device) {}

  const Tensor& covering(int64_t positions);

 private:
  const Architecture& architecture_;
  at::Device device_;
  Tensor table_;
};

// Llama's layer: "hidden" [T, H] in and out. A tensor-parallel rank has some of the heads and of the
// feed-forward width; a context-parallel rank has some of the queries, and borrows the others' keys and
// values.
class DecoderLayer : public Block {
 public:
  DecoderLayer(const Unit& unit, const ModelContext& context, RotaryTable& rotary);

  Tensors forward(const Tensors& inputs, const Pass& pass, Tensors* saved) override;
  Tensors backward(Tensors gradients, Tensors saved, const Pass& pass) override;
  BlockTraits traits() const override { return {.is_layer = true}; }

 private:
  struct Heads {
    Tensor query, key, value;
    Tensor rotated;  // query and key together
    Tensor key_value;
  };

  Heads split(const Tensor& qkv) const;
  Heads with_context(Heads heads, const MicroBatch& batch) const;
  AttentionGradients return_to_owners(AttentionGradients found, const MicroBatch& batch) const;
  Tensor remember(const char* kind, const Tensor& fresh, const Pass& pass) const;
  Tensor attention_forward(const Tensor& x, const Pass& pass, Tensors* saved) const;
  Tensor mlp_forward(const Tensor& x, const Tensor& attention_branch, const Pass& pass, Tensors* saved) const;
  Tensor attention_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const;
  Tensor mlp_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const;
  Tensor backward_to_residual(const Linear& linear, const Tensor& gradient, const Weight& norm,
                              const Normed& normed, const Tensor& residual_gradient, const Pass& pass,
                              Tensors& saved) const;

  const Kernels& kernels_;
  const Mesh& mesh_;
  const Architecture& architecture_;
  RotaryTable& rotary_;
  std::string name_;
  Weight attention_norm_, mlp_norm_;
  Linear qkv_, attention_out_, gate_up_, down_;
};

}  // namespace braise
