// Tries every possible set of degrees, each with its best sharding, offload and micro-batch.
#include "plan/search.h"

#include <algorithm>
#include <map>

#include "job/parallel/layout.h"

namespace braise {
namespace {

// Advice should hold even if the prediction is somewhat low.
constexpr double kUsableShare = 0.92;
// Of a GPU's memory, what its host is assumed to have for it. Every p4 to p6 instance has more.
constexpr double kHostShare = 1.25;
constexpr int64_t kMostNodes = 1024;
constexpr int64_t kEveryCountUpTo = 64;
constexpr int64_t kMostStages = 32;
constexpr int64_t kMostContextRanks = 64;
constexpr int64_t kShortestContextShare = 1024;
constexpr int64_t kMostMicroRows = 16;

std::vector<int64_t> divisors(int64_t number, int64_t limit) {
  std::vector<int64_t> found;
  for (int64_t divisor = 1; divisor <= std::min(number, limit); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

// If the machine's speed is unknown, layouts are ranked at a typical speed.
Machine with_some_speed(Machine machine) {
  if (machine.peak_flops == 0) machine.peak_flops = 100e12;
  return machine;
}

double middle_seconds(const Candidate& candidate) {
  return (candidate.time.fastest_seconds + candidate.time.slowest_seconds) / 2;
}

class Search {
 public:
  Search(const Job& job, const Machine& machine, const MeanRows& mean)
      : job_(job), machine_(with_some_speed(machine)), flops_(job), mean_(mean) {
    job_.compute.recompute = Recompute::kAuto;
  }

  std::vector<Candidate> run(int64_t nodes) {
    found_.clear();
    ParallelSpec& layout = job_.parallel;
    layout.nodes = nodes;
    layout.sequence_parallel = true;
    const int64_t longest_split =
        std::clamp<int64_t>(job_.data.row_length / kShortestContextShare, 1, kMostContextRanks);
    for (const int64_t tensor : divisors(layout.devices, layout.devices)) {
      for (const int64_t pipeline : divisors(layout.world() / tensor, kMostStages)) {
        const int64_t copies = layout.world() / (tensor * pipeline);
        for (const int64_t context : divisors(copies, longest_split)) {
          for (const int64_t expert :
               divisors(copies, std::max<int64_t>(1, job_.model.architecture.experts))) {
            layout.tensor = tensor;
            layout.pipeline = pipeline;
            layout.context = context;
            layout.expert = expert;
            try_degrees(copies);
          }
        }
      }
    }
    std::ranges::stable_sort(found_, {}, middle_seconds);
    return found_;
  }

 private:
  void try_degrees(int64_t copies) {
    ParallelSpec& layout = job_.parallel;
    layout.shard_degree = 1;
    Problems problems;
    check_layout(job_, problems);
    if (!problems.empty()) return;
    const std::pair degrees(layout.tensor, layout.expert);
    if (!holdings_.contains(degrees)) holdings_[degrees] = measure_holdings(job_);

    best_.reset();
    for (const int64_t shard_degree : divisors(copies, copies)) {
      layout.shard_degree = shard_degree;
      for (const Sharded sharded : {Sharded::kWeights, Sharded::kGradients, Sharded::kOptimizer}) {
        layout.sharded = sharded;
        if (shard_degree > 1 || sharded == Sharded::kWeights) try_savings(holdings_[degrees]);
      }
    }
    if (best_) found_.push_back(*best_);
  }

  // Starts with the settings that need the least memory, and stops at the first that do not fit.
  void try_savings(const Holdings& holdings) {
    const int64_t rows = RankLoad(job_).rows;
    for (const bool offload : {true, false}) {
      if (offload && !machine_.accelerated) continue;
      job_.compute.offload_activations = offload;
      int64_t& micro_rows = job_.batch.micro_rows = 1;
      while (micro_rows <= std::min(rows, kMostMicroRows) && consider(holdings)) micro_rows *= 2;
      if (micro_rows == 1) return;
    }
  }

  // False if it does not fit.
  bool consider(const Holdings& holdings) {
    const ParallelSpec& layout = job_.parallel;
    const std::tuple key(layout.tensor, layout.context, layout.expert);
    if (!layers_.contains(key))
      layers_[key] = layer_memory(job_, value_bytes(job_, machine_), machine_.accelerated);
    const auto [memory, recompute, host_bytes] = predict(job_, machine_, holdings, layers_[key]);
    if (memory.total() > kUsableShare * machine_.memory_bytes ||
        host_bytes > kHostShare * machine_.memory_bytes)
      return false;
    const StepTime time = mean_.tokens > 0
                              ? estimate_mean_step(job_, mean_, machine_, holdings, recompute)
                              : estimate_step(job_, machine_, holdings, layers_[key], flops_, recompute);
    const Candidate candidate{layout, job_.batch.micro_rows, job_.compute.offload_activations, memory,
                              time,   job_.optimizer,        job_.compute.fp8.has_value()};
    if (!best_ || middle_seconds(candidate) < middle_seconds(*best_)) best_ = candidate;
    return true;
  }

  Job job_;  // With the layout that is being tried.
  Machine machine_;
  StepFlops flops_;  // Of full rows.
  MeanRows mean_;
  std::map<std::pair<int64_t, int64_t>, Holdings> holdings_;
  std::map<std::tuple<int64_t, int64_t, int64_t>, LayerMemory> layers_;
  std::optional<Candidate> best_;
  std::vector<Candidate> found_;
};

}  // namespace

std::vector<Candidate> search_layouts(const Job& job, const Machine& machine, const MeanRows& mean) {
  return Search(job, machine, mean).run(job.parallel.nodes);
}

std::vector<Candidate> fit_with_smaller_optimizer(const Job& job, const Machine& machine,
                                                  const MeanRows& mean) {
  enum Saving : unsigned { kOffload = 1, kEightBits = 2, kNarrowMasters = 4, kNoFp8 = 8, kAll = 15 };
  const OptimizerSpec& own = job.optimizer;
  const unsigned possible = (machine.accelerated && !own.offload ? kOffload : 0U) |
                            (own.name == OptimizerKind::kAdamW ? kEightBits : 0U) |
                            (value_bytes(job, machine) == 2 && !own.bf16_masters ? kNarrowMasters : 0U) |
                            (job.compute.fp8 ? kNoFp8 : 0U);
  std::vector<Candidate> found;
  std::vector<unsigned> enough;
  for (unsigned savings = 1; savings <= kAll; ++savings) {
    const auto includes = [&](unsigned part) { return (savings & part) == part; };
    if ((savings & ~possible) != 0 || std::ranges::any_of(enough, includes)) continue;
    Job smaller = job;
    smaller.optimizer.offload |= includes(kOffload);
    smaller.optimizer.bf16_masters |= includes(kNarrowMasters);
    if (includes(kEightBits)) smaller.optimizer.name = OptimizerKind::kAdamW8Bit;
    if (includes(kNoFp8)) smaller.compute.fp8.reset();
    const std::vector<Candidate> layouts = search_layouts(smaller, machine, mean);
    if (layouts.empty()) continue;
    found.push_back(layouts.front());
    enough.push_back(savings);
  }
  return found;
}

std::optional<Candidate> fit_on_fewest_nodes(const Job& job, const Machine& machine) {
  Search search(job, machine, {});
  for (int64_t nodes = 1; nodes <= kMostNodes; nodes += nodes < kEveryCountUpTo ? 1 : nodes) {
    if (const std::vector<Candidate> found = search.run(nodes); !found.empty()) return found.front();
  }
  return std::nullopt;
}

}  // namespace braise
