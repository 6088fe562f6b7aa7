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

// Llama's layer: "hidden" [T, H] in and out.
class DecoderLayer : public Block {
 public:
  DecoderLayer(const Unit& unit, const ModelContext& context, RotaryTable& rotary);

  Tensors forward(const Tensors& inputs, const Pass& pass, Tensors* saved) override;
  Tensors backward(Tensors gradients, Tensors saved, const Pass& pass) override;
  bool is_layer() const override { return true; }

 private:
  struct Heads {
    Tensor query, key, value;
    Tensor rotated;  // query and key together
  };

  Heads split(const Tensor& qkv) const;
  Tensor remember(const char* kind, const Tensor& fresh, const Pass& pass) const;
  Tensor attention_forward(const Tensor& x, const Pass& pass, Tensors* saved) const;
  Tensor mlp_forward(const Tensor& x, const Tensor& attention_branch, const Pass& pass, Tensors* saved) const;
  Tensor attention_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const;
  Tensor mlp_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const;

  const Kernels& kernels_;
  const Architecture& architecture_;
  RotaryTable& rotary_;
  std::string name_;
  Weight attention_norm_, mlp_norm_;
  Linear qkv_, attention_out_, gate_up_, down_;
};

}  // namespace braise
