// Adds up each unit's tensors as tensor and expert parallelism divide them.
#include "plan/holdings.h"

#include <algorithm>

#include "arch/layer_spec.h"
#include "base/numbers.h"
#include "job/parallel/slices.h"

namespace braise {
namespace {

// Four bits a value, a byte for each 64 of them, and a float for each 256 of those.
constexpr double kNf4BytesPerValue = 0.5 + 1.0 / 64 + 4.0 / (64 * 256);

BlockSize measure_block(const UnitInfo& unit, const Job& job) {
  BlockSize block;
  for (const WeightInfo& weight : unit.weights) {
    UnitSize& size = weight.experts > 0 ? block.experts : block.dense;
    const double share = weight.experts > 0 ? 1 / static_cast<double>(job.parallel.expert) : 1;
    double own = 0;
    for (const TensorInfo& tensor : weight.tensors) {
      const auto whole = static_cast<double>(tensor.size());
      const double part =
          share * static_cast<double>(
                      tensor_parallel_box(tensor, job.model.architecture, job.parallel.tensor, 0).size());
      own += part;
      if (weight.storage == Storage::kTrainable)
        size.state_bytes += static_cast<double>(optimizer_state_bytes(job.optimizer, tensor)) / whole * part;
      if (weight.storage == Storage::kTrainable && job.optimizer.name == OptimizerKind::kMuon &&
          tensor.is_hidden_matrix) {
        // Five iterations, each with two products of the matrix's size and one of its Gram matrix's.
        const auto side = static_cast<double>(std::ranges::min(tensor.shape));
        size.orthogonalizing_flops += share * 5 * (4 * whole + 2 * side * side) * side;
        size.largest_orthogonalized = std::max(size.largest_orthogonalized, whole);
      }
      size.largest_tensor = std::max(size.largest_tensor, whole);
    }
    if (weight.storage == Storage::kTrainable) size.trained += own;
    if (weight.storage == Storage::kFrozen) size.frozen += own;
    // Tensor parallelism does not divide the codes.
    if (weight.storage == Storage::kNf4)
      size.nf4_bytes += kNf4BytesPerValue * share * static_cast<double>(weight.size());
    if (!weight.is_linear) continue;
    size.linear += own;
    size.largest_linear = std::max(size.largest_linear, own);
  }
  return block;
}

}  // namespace

Holdings measure_holdings(const Job& job) {
  const ModelDescription model = describe_model(job.model.architecture, job.lora);
  Holdings holdings{.embedding = measure_block(model.embedding, job), .head = measure_block(model.head, job)};
  for (const UnitInfo& unit : model.layers) holdings.layers.push_back(measure_block(unit, job));
  for (const UnitInfo& unit : model.tower) holdings.tower.push_back(measure_block(unit, job));
  return holdings;
}

bool may_share_prefixes(const Job& job, bool on_cpu, bool training) {
  if (!on_cpu) return false;
  const Architecture& model = job.model.architecture;
  const ParallelSpec& layout = job.parallel;
  // Context and sequence parallelism need equal token counts on their ranks.
  if (layout.context > 1 || (layout.tensor > 1 && layout.sequence_parallel)) return false;
  // Under longrope a prefix turns otherwise in a long document than in a short one.
  if (model.vision || model.has_longrope() || !mixes_only_by_attention(model)) return false;
  const bool drops = model.embedding_dropout > 0 || model.residual_dropout > 0 ||
                     model.attention_dropout > 0 || (job.lora && job.lora->dropout > 0);
  return !training || (!drops && model.experts == 0 && !job.compute.fp8);
}

RankLoad::RankLoad(const Job& job) {
  const int64_t together = job.objective.rows() == RowKind::kPair ? 2 : 1;
  rows = together * divide_up(step_documents(job) / together, job.parallel.data());
  const int64_t at_once = together * std::max(job.batch.micro_rows, lane_count(job));
  micro_batches = divide_up(rows, at_once);
  micro_rows = static_cast<double>(std::min(rows, at_once));
  micro_tokens = micro_rows * static_cast<double>(divide_up(job.data.row_length, job.parallel.context));
}

}  // namespace braise
