// Counts the bytes along each parallel axis, and adds the time of those that compute cannot hide.
#include "plan/speed.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "job/parallel/layout.h"
#include "plan/sampling.h"

namespace braise {
namespace {

// The share of the peak that a step's arithmetic is assumed to get.
struct Efficiency {
  double low, high;
};
constexpr Efficiency kAccelerator{0.45, 0.6};
constexpr Efficiency kCpu{0.4, 0.9};
// With this many tokens in a micro-batch, reading the weights and launching kernels take as long as the
// arithmetic.
constexpr double kHalfRateTokens = 100;
// Peak arithmetic over memory bandwidth, as of an H100 and of a few server cores.
constexpr double kAcceleratorFlopsPerByte = 300;
constexpr double kCpuFlopsPerByte = 10;
constexpr double kSlowDecoding = 4;  // With the cache's reads and the launches of small kernels.
constexpr double kHostLinkBytesPerSecond = 20e9;
constexpr double kHopWithinNodeSeconds = 3e-6;
constexpr double kHopBetweenNodesSeconds = 25e-6;

class TrafficCounter {
 public:
  TrafficCounter(const Job& job, const Machine& machine) : layout_(job.parallel), machine_(machine) {}

  // `calls` ring collectives among `size` ranks that lie `stride` apart, on `whole_bytes` in all.
  void ring(const char* axis, int64_t stride, int64_t size, double whole_bytes, double calls, bool overlaps) {
    const auto members = static_cast<double>(size);
    send(axis, stride, size, whole_bytes * (members - 1) / members, calls, overlaps, /*as_ring=*/true);
  }

  // A ring leaves each node once, so it gets the bandwidth of all its ranks there. A send gets one rank's.
  void send(const char* axis, int64_t stride, int64_t size, double bytes, double calls, bool overlaps,
            bool as_ring) {
    if (size == 1 || bytes == 0) return;
    const int64_t on_node = std::clamp<int64_t>(layout_.devices / stride, 1, size);
    const bool crosses = on_node < size;
    const double network = machine_.network_of_node * static_cast<double>(as_ring ? on_node : 1) /
                           static_cast<double>(layout_.devices);
    const double rate = crosses ? std::min(machine_.link_within_node, network) : machine_.link_within_node;
    const int64_t nodes = (size + on_node - 1) / on_node;
    const double latency = as_ring ? static_cast<double>(size - nodes) * kHopWithinNodeSeconds +
                                         static_cast<double>(nodes - 1) * kHopBetweenNodesSeconds
                                   : kHopBetweenNodesSeconds;
    add({axis, bytes, bytes / rate + calls * latency, crosses, overlaps});
  }

  void add(const Traffic& more) {
    if (traffic.empty() || std::string_view(traffic.back().axis) != more.axis) return traffic.push_back(more);
    traffic.back().bytes += more.bytes;
    traffic.back().seconds += more.seconds;
    traffic.back().crosses_nodes |= more.crosses_nodes;
  }

  std::vector<Traffic> traffic;

 private:
  const ParallelSpec& layout_;
  const Machine& machine_;
};

// Of an average stage.
BlockSize stage_total(const Holdings& holdings, int64_t stages) {
  BlockSize total;
  const auto add = [&](const BlockSize& block) {
    for (const auto kind : {&BlockSize::dense, &BlockSize::experts}) {
      for (const auto part : {&UnitSize::trained, &UnitSize::frozen, &UnitSize::nf4_bytes,
                              &UnitSize::state_bytes, &UnitSize::orthogonalizing_flops})
        total.*kind.*part += block.*kind.*part / static_cast<double>(stages);
    }
  };
  add(holdings.embedding);
  add(holdings.head);
  std::ranges::for_each(holdings.layers, add);
  std::ranges::for_each(holdings.tower, add);
  return total;
}

std::vector<Traffic> count_traffic(const Job& job, const Machine& machine, const Holdings& holdings,
                                   const LayerMemory& activations, const RecomputePlan& recompute) {
  const ParallelSpec& layout = job.parallel;
  const Architecture& model = job.model.architecture;
  const RankLoad load(job);
  const auto bytes = static_cast<double>(value_bytes(job, machine));
  const auto passes = static_cast<double>(load.micro_batches);
  const int64_t first_stage = layers_on_stage(job, 0);
  const auto layers = static_cast<double>(first_stage);
  const bool in_lanes = lane_count(job) > 1;
  const double forwards = 1 + recompute.full_share();
  const BlockSize stage = stage_total(holdings, layout.pipeline);
  const int64_t copies = layout.data() * layout.context;
  const int64_t expert_shards = expert_shard_degree(layout);
  TrafficCounter count(job, machine);

  const double gathers = layout.sharded == Sharded::kWeights ? 2 * passes : 1;
  const double scatters = keeps_whole_gradients(layout) ? 1 : passes;
  const auto shard = [&](const UnitSize& unit, int64_t stride, int64_t size) {
    const double weights =
        layout.sharded == Sharded::kWeights ? unit.stored_bytes(bytes) : unit.trained * bytes;
    count.ring("shard", stride, size, gathers * weights + scatters * 4 * unit.trained,
               (gathers + scatters) * layers, true);
  };
  shard(stage.dense, layout.tensor, layout.shard_degree);
  shard(stage.experts, layout.tensor * layout.expert, expert_shards);
  // An all-reduce goes round twice.
  const auto replicate = [&](const UnitSize& unit, int64_t shards, int64_t apart) {
    count.ring("replica", layout.tensor * apart, copies / apart,
               2 * 4 * unit.trained / static_cast<double>(shards), 2 * layers, true);
  };
  replicate(stage.dense, layout.shard_degree, layout.shard_degree);
  replicate(stage.experts, expert_shards, expert_shards * layout.expert);

  // Each of two branches gathers its tokens and scatters its sums; backward gathers its input once more.
  // Recompute stops before the last scatter.
  const double stream = load.micro_tokens * bytes * static_cast<double>(model.hidden);
  const double layer_passes = layers * passes;
  const double exchanges = layer_passes * (layout.sequence_parallel ? 10 + 3 * recompute.full_share()
                                                                    : 8 + 2 * recompute.full_share());
  count.ring("tensor", 1, layout.tensor, exchanges * stream, exchanges, in_lanes);
  const double keys_values = load.micro_tokens * bytes *
                             static_cast<double>(2 * layout.context * model.head_dim *
                                                 std::max<int64_t>(1, model.kv_heads / layout.tensor));
  count.ring("context", layout.tensor, layout.context, layer_passes * (forwards + 2) * keys_values,
             layer_passes * (forwards + 2), in_lanes);
  const double dispatches = layer_passes * 2 * (forwards + 1);
  const double leaving = 1 - 1 / static_cast<double>(layout.expert);
  count.send("expert", layout.tensor, layout.expert,
             dispatches * stream * static_cast<double>(model.experts_per_token) * leaving, dispatches,
             in_lanes,
             /*as_ring=*/false);
  const double residual = stream / static_cast<double>(layout.sequence_parallel ? layout.tensor : 1);
  const double messages = 2 * passes * static_cast<double>(chunks_per_stage(job));
  count.send("pipeline", layout.world() / layout.pipeline, layout.pipeline, messages * residual, messages,
             true, /*as_ring=*/false);
  if (job.compute.offload_activations && machine.accelerated) {
    double kept = 0;
    for (int64_t layer = 0; layer < first_stage; ++layer)
      kept += activations[layer].kept(recompute.of_layer(0));
    const double offloaded = passes * load.micro_tokens * kept;
    count.add({"offload", offloaded, 2 * offloaded / kHostLinkBytesPerSecond, false, true});
  }
  if (job.optimizer.offload && machine.accelerated) {
    const auto stored = [&](const UnitSize& unit, int64_t shards) {
      return (unit.state_bytes + (job.optimizer.bf16_masters ? 0 : 4 * unit.trained)) /
             static_cast<double>(shards);
    };
    const double state = stored(stage.dense, layout.shard_degree) + stored(stage.experts, expert_shards);
    count.add({"optimizer", state, 2 * state / kHostLinkBytesPerSecond, false, false});
  }
  return count.traffic;
}

// A step's share of the time that sampling spends on reading the weights, once for each token of each wave.
double decoding_seconds(const Job& job, const Machine& machine, const Holdings& holdings) {
  if (!job.objective.grpo) return 0;
  const GrpoSpec& spec = *job.objective.grpo;
  const auto bytes = static_cast<double>(value_bytes(job, machine));
  const BlockSize whole = stage_total(holdings, 1);
  const double flops_per_byte = machine.accelerated ? kAcceleratorFlopsPerByte : kCpuFlopsPerByte;
  const double pass = (whole.dense.stored_bytes(bytes) + whole.experts.stored_bytes(bytes)) * flops_per_byte /
                      machine.peak_flops;
  const int64_t prompts = divide_up(job.batch.global_rows, job.parallel.data() * job.parallel.context);
  const int64_t waves = divide_up(prompts * spec.samples, decoded_together(machine.accelerated));
  return pass * static_cast<double>(waves * std::min(spec.max_new_tokens, job.data.row_length)) /
         static_cast<double>(job.objective.steps_per_batch());
}

// One rank's share of Muon's matrices.
double orthogonalizing_flops(const ParallelSpec& layout, const Holdings& holdings) {
  const BlockSize stage = stage_total(holdings, layout.pipeline);
  const auto share = [&](const UnitSize& unit, int64_t shards, int64_t holders) {
    return unit.orthogonalizing_flops /
           static_cast<double>(shards * std::min(kMostMuonWorkers, holders / shards));
  };
  const int64_t ranks = layout.world() / layout.pipeline;
  return share(stage.dense, layout.shard_degree, ranks) +
         share(stage.experts, expert_shard_degree(layout), ranks / layout.expert);
}

// In the time of bf16 FLOPs, for all ranks together.
double executed_flops(const Job& job, const Machine& machine, const StepFlops& flops,
                      const RecomputePlan& recompute) {
  const double speedup = linear_speedup(job, machine);
  const double linear = flops.model - flops.attention - flops.head;
  const double token_layers =
      static_cast<double>(step_documents(job) * job.data.row_length * job.model.architecture.layers);
  const double again =
      token_layers * RecomputeFlops(job, speedup).of(recompute) / static_cast<double>(recompute.layers);
  const double tower_again = recompute.tower == Recompute::kFull ? flops.images / (job.lora ? 2 : 3) : 0;
  return linear / speedup + flops.attention + flops.head + again + tower_again + flops.frozen;
}

// The rows of a pair or of a group are taken to differ only in their labelled tokens.
TokenShares token_shares(const Job& job, const MeanRows& mean, const Machine& machine) {
  const double labelled = mean.labelled_share;
  if (mean.tokens == 0 || !may_share_prefixes(job, !machine.accelerated, /*training=*/true))
    return {.labelled = labelled};
  const ObjectiveSpec& objective = job.objective;
  const int64_t answers = objective.grpo                       ? objective.grpo->samples
                          : objective.rows() == RowKind::kPair ? 2
                                                               : 1;
  return {labelled + (1 - labelled) / static_cast<double>(answers), labelled};
}

}  // namespace

StepFlops::StepFlops(const Job& job, const TokenShares& shares) {
  const FlopCounter count(job);
  const int64_t rows = step_documents(job);
  const int64_t length = job.data.row_length;
  const int64_t window = job.model.architecture.sliding_window;
  const auto squares = [&](int64_t side) {
    return static_cast<double>(rows) * static_cast<double>(side) * static_cast<double>(side);
  };
  TokenCounts counts{
      .squared_document_lengths = squares(length),
      .squared_lengths_past_window = window > 0 ? squares(std::max<int64_t>(0, length - window)) : 0};
  attention = count(counts);
  counts.tokens = std::llround(shares.computed * static_cast<double>(rows * length));
  counts.labelled_tokens = std::llround(shares.labelled * static_cast<double>(rows * length));
  head = count({.labelled_tokens = counts.labelled_tokens});
  if (job.model.architecture.vision) {
    counts.images = rows * job.data.images_per_row;
    counts.tokens_beside_images = counts.tokens;
    images = count({.images = counts.images});
  }
  model = count(counts);
  const auto forward_of = [&](Job scorer) {
    scorer.lora.reset();
    return FlopCounter(scorer)(counts) / 3;
  };
  const ObjectiveSpec& objective = job.objective;
  // GRPO samples and scores a batch once for all its updates, and a pair is scored once for all epochs.
  const double uses = objective.grpo                       ? static_cast<double>(objective.grpo->updates)
                      : objective.rows() == RowKind::kPair ? std::max(1.0, job.max_epochs)
                                                           : 1;
  if (objective.has_reference() || job.guide) frozen += forward_of(guide_job(job)) / uses;
  if (objective.grpo) frozen += forward_of(job) * (objective.steps_per_batch() > 1 ? 2 : 1) / uses;
}

StepTime estimate_step(const Job& job, const Machine& machine, const Holdings& holdings,
                       const LayerMemory& activations, const StepFlops& flops,
                       const RecomputePlan& recompute) {
  StepTime time{count_traffic(job, machine, holdings, activations, recompute)};
  if (machine.peak_flops == 0) return time;
  const ParallelSpec& layout = job.parallel;
  const RankLoad load(job);
  // The busiest rank sets the pace: the one with the most rows, in the stage with the most work.
  const auto layers = static_cast<double>(job.model.architecture.layers);
  const double in_layers = executed_flops(job, machine, flops, recompute) - flops.head;
  const auto in_stage = [&](int64_t stage) {
    return in_layers * static_cast<double>(layers_on_stage(job, stage)) / layers;
  };
  const double own = std::max(in_stage(0), in_stage(layout.pipeline - 1) + flops.head) *
                     static_cast<double>(load.rows) /
                     static_cast<double>(step_documents(job) * layout.tensor * layout.context);
  const double at_peak = own / machine.peak_flops * (1 + kHalfRateTokens / load.micro_tokens);
  double hidden = 0;
  double exposed = 0;
  for (const Traffic& traffic : time.traffic) (traffic.overlaps ? hidden : exposed) += traffic.seconds;
  const double with_bubble = 1 + static_cast<double>(layout.pipeline - 1) /
                                     static_cast<double>(load.micro_batches * chunks_per_stage(job));
  const Efficiency efficiency = machine.accelerated ? kAccelerator : kCpu;
  const double decoding = decoding_seconds(job, machine, holdings);
  const double updating = orthogonalizing_flops(layout, holdings) / machine.peak_flops;
  time.fastest_seconds = std::max((at_peak / efficiency.high + exposed) * with_bubble, hidden + exposed) +
                         decoding + updating / efficiency.high;
  time.slowest_seconds = (at_peak / efficiency.low + exposed) * with_bubble + hidden +
                         kSlowDecoding * decoding + updating / efficiency.low;
  return time;
}

std::vector<std::string> speed_assumptions(const Job& job, const Machine& machine) {
  const Efficiency efficiency = machine.accelerated ? kAccelerator : kCpu;
  return {job.objective.grpo ? "Every prompt and answer is as long as it may be, and no group is skipped."
          : job.objective.rows() == RowKind::kPair
              ? "Both sides of every pair are as long as they may be."
              : "Every row is one full document, and every token is learned.",
          fmt::format("Arithmetic runs at {:.0f}% to {:.0f}% of {:.4g} TFLOP/s a rank{}.",
                      100 * efficiency.low, 100 * efficiency.high, machine.peak_flops / 1e12,
                      machine.accelerated && job.compute.fp8
                          ? fmt::format(", and FP8 linear layers {}x as fast", kFp8Speedup)
                          : ""),
          fmt::format("Collectives get {:.0f} GB/s within a node, and a node's network {:.0f} GB/s.{}",
                      machine.link_within_node / 1e9, machine.network_of_node / 1e9,
                      machine.accelerated
                          ? fmt::format(" Offloading gets {:.0f} GB/s.", kHostLinkBytesPerSecond / 1e9)
                          : ""),
          "Traffic that overlaps is wholly hidden at the fast end, and not at all at the slow end.",
          "Start-up, validation, saving and failures are left out."};
}

Job with_mean_rows(Job job, const MeanRows& mean) {
  if (mean.tokens == 0) return job;
  job.batch.micro_rows *= job.data.row_length / mean.tokens;
  job.data.row_length = mean.tokens;
  return job;
}

StepTime estimate_mean_step(const Job& job, const MeanRows& mean, const Machine& machine,
                            const Holdings& holdings, const RecomputePlan& recompute) {
  const Job timed = with_mean_rows(job, mean);
  return estimate_step(timed, machine, holdings,
                       layer_memory(timed, value_bytes(timed, machine), machine.accelerated),
                       StepFlops(timed, token_shares(timed, mean, machine)), recompute);
}

}  // namespace braise
