#include "model/vocabulary_blocks.h"

#include <ATen/ATen.h>

namespace braise {
namespace {

// Each chunk reads the output matrix three times and rewrites its gradient, so chunks are as large as memory
// allows.
constexpr int64_t kCpuChunkBytes = int64_t{128} << 20;
constexpr int64_t kGpuChunkBytes = int64_t{1} << 30;
constexpr int64_t kGemmTile = 128;

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

int64_t rows_per_chunk(const Tensor& normed, int64_t vocabulary) {
  const int64_t budget = normed.is_cpu() ? kCpuChunkBytes : kGpuChunkBytes;
  const int64_t most = std::max<int64_t>(kGemmTile, budget / (vocabulary * normed.element_size()));
  const int64_t rows = normed.size(0);
  const int64_t chunks = (rows + most - 1) / most;
  return std::min(rows, round_up((rows + chunks - 1) / chunks, kGemmTile));
}

}  // namespace

Tensors Embedding::forward(const Tensors& /*inputs*/, const Pass& pass, Tensors* /*saved*/) {
  return {{"hidden", table_.value().index_select(0, pass.batch.ids)}};
}

Tensors Embedding::backward(Tensors gradients, Tensors /*saved*/, const Pass& pass) {
  if (const Tensor table_gradient = table_.gradient(); table_gradient.defined()) {
    kernels_.embedding_backward_(table_gradient, take(gradients, "hidden"), pass.batch.groups.value());
  }
  return {};
}

Head::Head(Weight norm, Weight output, const ModelContext& context)
    : kernels_(context.placement.kernels),
      epsilon_(context.job.model.architecture.norm_epsilon),
      norm_(norm),
      output_(output) {}

Tensors Head::forward(const Tensors& inputs, const Pass& pass, Tensors* saved) {
  const MicroBatch& batch = pass.batch;
  const Tensor& hidden = inputs.at("hidden");
  const Tensor chosen = batch.labelled.defined() ? hidden.index_select(0, batch.labelled) : hidden;
  if (chosen.size(0) == 0) return {{"loss", at::zeros({}, hidden.options().dtype(at::kDouble))}};

  const Normed normed = kernels_.rms_norm_(chosen, {}, norm_.value(), epsilon_);
  if (!batch.targets.defined()) {
    const Tensor output = output_.value();
    const Tensor logits = at::empty({chosen.size(0), output.size(0)}, hidden.options().dtype(at::kFloat));
    kernels_.matmul_(logits, normed.output, output.t(), /*accumulate=*/false, 1);
    return {{"logits", logits}};
  }
  const Tensor loss = loss_(normed.output, batch.targets, saved != nullptr ? pass.gradient_scale : 0);
  if (saved != nullptr)
    *saved = {{"input", chosen}, {"rms", normed.inverse_rms}, {"gradient", normed.output}};
  return {{"loss", loss}};
}

Tensors Head::backward(Tensors /*gradients*/, Tensors saved, const Pass& pass) {
  const MicroBatch& batch = pass.batch;
  const Tensor gradient = take(saved, "gradient");
  const Tensor norm = norm_.value();
  if (gradient.defined()) {
    kernels_.rms_norm_backward_(gradient, {take(saved, "input"), {}, take(saved, "rms")}, norm, {},
                                norm_.gradient());
  }
  if (!batch.labelled.defined()) return {{"hidden", gradient}};
  const Tensor everywhere = at::zeros({batch.ids.size(0), norm.size(0)}, norm.options());
  if (gradient.defined()) everywhere.index_copy_(0, batch.labelled, gradient);
  return {{"hidden", everywhere}};
}

// Unless `gradient_scale` is 0, overwrites `normed` with its gradient and adds to the output matrix's.
Tensor Head::loss_(const Tensor& normed, const Tensor& targets, double gradient_scale) const {
  const Tensor output = output_.value();
  const Tensor output_gradient = output_.gradient();
  const int64_t vocabulary = output.size(0);
  const int64_t chunk = rows_per_chunk(normed, vocabulary);
  // Aligned rows keep an odd vocabulary on the fast GEMMs.
  const Tensor buffer =
      at::empty({chunk, round_up(vocabulary, 16)}, normed.options()).narrow(1, 0, vocabulary);
  Tensor total = at::zeros({}, normed.options().dtype(at::kDouble));
  for (int64_t first = 0; first < normed.size(0); first += chunk) {
    const int64_t rows = std::min(chunk, normed.size(0) - first);
    const Tensor x = normed.narrow(0, first, rows);
    const Tensor logits = buffer.narrow(0, 0, rows);
    kernels_.matmul_(logits, x, output.t(), /*accumulate=*/false, 1);
    total.add_(
        kernels_.cross_entropy_(logits, targets.narrow(0, first, rows), gradient_scale).sum(at::kDouble));
    if (gradient_scale == 0) continue;
    if (output_gradient.defined()) kernels_.matmul_(output_gradient, logits.t(), x, /*accumulate=*/true, 1);
    kernels_.matmul_(x, logits, output, /*accumulate=*/false, 1);
  }
  return total;
}

}  // namespace braise
