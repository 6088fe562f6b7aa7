#include "model/decoder_layer.h"

#include <ATen/ATen.h>

#include <bit>

#include "job/rotary.h"

namespace braise {
namespace {

constexpr int64_t kNoWindow = 0;

int64_t next_power_of_two(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value)));
}

}  // namespace

const Tensor& RotaryTable::covering(int64_t positions) {
  if (!table_.defined() || table_.size(0) < positions) {
    const std::vector<float> values = rotary_table(architecture_, next_power_of_two(positions));
    table_ =
        upload(values.data(), std::ssize(values), at::kFloat, device_).view({-1, architecture_.head_dim});
  }
  return table_;
}

DecoderLayer::DecoderLayer(const Unit& unit, const ModelContext& context, RotaryTable& rotary)
    : kernels_(context.placement.kernels),
      mesh_(context.placement.mesh),
      architecture_(context.job.model.architecture),
      rotary_(rotary),
      name_(unit.info().name),
      attention_norm_(unit.weight("attention_norm")),
      mlp_norm_(unit.weight("mlp_norm")),
      qkv_(unit, "qkv", context),
      attention_out_(unit, "attention_out", context),
      gate_up_(unit, "gate_up", context),
      down_(unit, "down", context) {}

Tensors DecoderLayer::forward(const Tensors& inputs, const Pass& pass, Tensors* saved) {
  const Tensor& x = inputs.at("hidden");
  return {{"hidden", mlp_forward(x, attention_forward(x, pass, saved), pass, saved)}};
}

Tensors DecoderLayer::backward(Tensors gradients, Tensors saved, const Pass& pass) {
  const Tensor middle_gradient = mlp_backward(take(gradients, "hidden"), pass, saved);
  return {{"hidden", attention_backward(middle_gradient, pass, saved)}};
}

DecoderLayer::Heads DecoderLayer::split(const Tensor& qkv) const {
  const int64_t queries = architecture_.heads / mesh_.tensor.size();
  const int64_t keys = std::max<int64_t>(1, architecture_.kv_heads / mesh_.tensor.size());
  const Tensor heads = qkv.view({qkv.size(0), queries + 2 * keys, architecture_.head_dim});
  return {heads.narrow(1, 0, queries), heads.narrow(1, queries, keys), heads.narrow(1, queries + keys, keys),
          heads.narrow(1, 0, queries + keys), heads.narrow(1, queries, 2 * keys)};
}

// The gathered keys and values last for one call: backward gathers them again.
DecoderLayer::Heads DecoderLayer::with_context(Heads heads, const MicroBatch& batch) const {
  if (mesh_.context.size() == 1) return heads;
  const std::vector<Tensor> halves =
      mesh_.context.all_gather(heads.key_value.contiguous()).index_select(0, batch.key_rows).chunk(2, 1);
  heads.key = halves[0];
  heads.value = halves[1];
  return heads;
}

// The backward of with_context(). A row gets at most two terms, so their order cannot matter.
AttentionGradients DecoderLayer::return_to_owners(AttentionGradients found, const MicroBatch& batch) const {
  if (mesh_.context.size() == 1) return found;
  const Tensor both = at::cat({found.key, found.value}, 1);
  const Tensor gathered =
      at::zeros({mesh_.context.size() * batch.tokens(), both.size(1), both.size(2)}, both.options());
  const std::vector<Tensor> halves =
      mesh_.context.reduce_scatter(gathered.index_add_(0, batch.key_rows, both)).chunk(2, 1);
  return {found.query, halves[0], halves[1]};
}

// Appends to the cache of the one document being generated, and returns all of it.
Tensor DecoderLayer::remember(const char* kind, const Tensor& fresh, const Pass& pass) const {
  Tensor& cache = (*pass.key_value_cache)[name_ + kind];
  const int64_t total = pass.batch.documents.key_offsets.back();
  const int64_t earlier = total - fresh.size(0);
  if (!cache.defined() || cache.size(0) < total) {
    const Tensor larger =
        at::empty({next_power_of_two(total), fresh.size(1), fresh.size(2)}, fresh.options());
    if (earlier > 0) larger.narrow(0, 0, earlier).copy_(cache.narrow(0, 0, earlier));
    cache = larger;
  }
  cache.narrow(0, earlier, fresh.size(0)).copy_(fresh);
  return cache.narrow(0, 0, total);
}

// Returns the attention branch, without the residual.
Tensor DecoderLayer::attention_forward(const Tensor& x, const Pass& pass, Tensors* saved) const {
  const MicroBatch& batch = pass.batch;
  Normed normed = kernels_.rms_norm_(x, {}, attention_norm_.value(), architecture_.norm_epsilon);
  const Tensor qkv = qkv_.forward(mesh_.gather_tokens(std::exchange(normed.output, {})), pass, saved);
  Heads heads = split(qkv);
  kernels_.rope_(heads.rotated, heads.rotated, rotary_.covering(batch.position_limit), batch.positions,
                 /*inverse=*/false);
  heads = with_context(heads, batch);
  if (pass.key_value_cache != nullptr) {
    heads.key = remember(" keys", heads.key, pass);
    heads.value = remember(" values", heads.value, pass);
  }
  const Attended attended =
      kernels_.attention(heads.query, heads.key, heads.value, batch.documents, kNoWindow);
  if (saved != nullptr) {
    saved->insert({{"input", x},
                   {"attention_rms", normed.inverse_rms},
                   {"qkv", qkv},
                   {"attended", attended.output},
                   {"log_sum_exp", attended.log_sum_exp}});
  }
  return mesh_.sum_to_residual_(attention_out_.forward(attended.output.flatten(1), pass, saved));
}

// Returns the layer's output.
Tensor DecoderLayer::mlp_forward(const Tensor& x, const Tensor& attention_branch, const Pass& pass,
                                 Tensors* saved) const {
  Normed normed = kernels_.rms_norm_(x, attention_branch, mlp_norm_.value(), architecture_.norm_epsilon);
  const Tensor gate_up = gate_up_.forward(mesh_.gather_tokens(std::exchange(normed.output, {})), pass, saved);
  if (saved != nullptr) {
    saved->insert({{"middle", normed.input}, {"mlp_rms", normed.inverse_rms}});
    if (pass.keep_widest) (*saved)["gate_up"] = gate_up;
  }
  return mesh_.sum_to_residual_(down_.forward(kernels_.swiglu(gate_up), pass, saved)).add_(normed.input);
}

Tensor DecoderLayer::mlp_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const {
  const Normed normed{take(saved, "middle"), {}, take(saved, "mlp_rms")};
  Tensor gate_up = take(saved, "gate_up");
  if (!gate_up.defined()) {
    const Tensor input =
        kernels_.rms_norm_(normed.input, {}, mlp_norm_.value(), architecture_.norm_epsilon).output;
    gate_up = gate_up_.forward(mesh_.gather_tokens(input), pass, nullptr);
  }
  {
    const Linear::Backward down = down_.backward_input(mesh_.gather_tokens(gradient), pass, saved);
    kernels_.swiglu_backward_(gate_up, down.input_gradient);
    const Tensor& product = down.input_gradient;
    down_.backward_weights(down, product, pass);
  }
  return backward_to_residual(gate_up_, gate_up, mlp_norm_, normed, gradient, pass, saved);
}

Tensor DecoderLayer::attention_backward(const Tensor& gradient, const Pass& pass, Tensors& saved) const {
  const MicroBatch& batch = pass.batch;
  const Tensor qkv = take(saved, "qkv");
  {
    const Attended attended{take(saved, "attended"), take(saved, "log_sum_exp")};
    const Linear::Backward out = attention_out_.backward_input(mesh_.gather_tokens(gradient), pass, saved);
    attention_out_.backward_weights(out, attended.output.flatten(1), pass);
    const Heads heads = split(qkv);
    const Heads seen = with_context(heads, batch);
    const AttentionGradients found = return_to_owners(
        kernels_.attention_backward(out.input_gradient.view(attended.output.sizes()), seen.query, seen.key,
                                    seen.value, attended, batch.documents, kNoWindow),
        batch);
    // From here on, qkv holds its own gradient.
    const Tensor& table = rotary_.covering(batch.position_limit);
    kernels_.rope_(heads.query, found.query, table, batch.positions, /*inverse=*/true);
    kernels_.rope_(heads.key, found.key, table, batch.positions, /*inverse=*/true);
    heads.value.copy_(found.value);
  }
  const Normed normed{take(saved, "input"), {}, take(saved, "attention_rms")};
  return backward_to_residual(qkv_, qkv, attention_norm_, normed, gradient, pass, saved);
}

// Back through a branch's first linear layer and its norm, to the gradient of the residual stream before it.
Tensor DecoderLayer::backward_to_residual(const Linear& linear, const Tensor& gradient, const Weight& norm,
                                          const Normed& normed, const Tensor& residual_gradient,
                                          const Pass& pass, Tensors& saved) const {
  const Linear::Backward backward = linear.backward_input(gradient, pass, saved);
  Tensor result = mesh_.sum_to_residual_(backward.input_gradient);
  const Tensor input =
      kernels_.rms_norm_backward_(result, normed, norm.value(), residual_gradient, norm.gradient());
  if (linear.is_trained()) linear.backward_weights(backward, mesh_.gather_tokens(input), pass);
  return result;
}

}  // namespace braise
