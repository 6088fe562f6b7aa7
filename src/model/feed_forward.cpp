#include "model/feed_forward.h"

namespace braise {

FeedForward::FeedForward(const Unit& unit, const ModelContext& context, Activation activation)
    : kernels_(context.placement.kernels),
      activation_(activation),
      up_(unit, activation == Activation::kSwiGlu ? "gate_up" : "up", context),
      down_(unit, "down", context) {}

Tensor FeedForward::forward(Tensor x, const Pass& pass, Tensors* saved) const {
  const Tensor widest = up_.forward(std::exchange(x, {}), pass, saved);
  if (saved != nullptr && pass.keep_widest) (*saved)["widest"] = widest;
  return down_.forward(activated(widest), pass, saved);
}

void FeedForward::recompute(Tensor x, const Pass& pass, Tensors& saved) const {
  const Tensor widest = up_.forward(std::exchange(x, {}), pass, &saved);
  saved["widest"] = widest;
  if (down_.has_adapters()) down_.recompute(activated(widest), pass, saved);
}

Tensor FeedForward::activated(const Tensor& widest) const {
  return activation_ == Activation::kSwiGlu ? kernels_.swiglu(widest)
                                            : kernels_.gelu(widest, activation_ == Activation::kGeluTanh);
}

Branch::Backward FeedForward::backward(Tensor gradient, const std::function<Tensor()>& input,
                                       const Pass& pass, Tensors& saved) const {
  Tensor widest = take(saved, "widest");
  if (!widest.defined()) widest = up_.forward(input(), pass, nullptr);
  {
    const Linear::Backward down = down_.backward_input(std::exchange(gradient, {}), pass, saved);
    if (activation_ == Activation::kSwiGlu) {
      kernels_.swiglu_backward_(widest, down.input_gradient);
    } else {
      kernels_.gelu_backward_(widest, down.input_gradient, activation_ == Activation::kGeluTanh);
    }
    const Tensor& down_input = down.input_gradient;
    down_.backward_weights(down, down_input, pass);
  }
  // `widest` now holds its own gradient.
  return backward_to_input(up_, widest, pass, saved);
}

}  // namespace braise
