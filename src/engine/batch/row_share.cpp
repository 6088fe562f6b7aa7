// The ranks pool their rows' sizes, and each then computes the same assignment.
#include "engine/batch/row_share.h"

#include <ATen/ATen.h>

#include "engine/batch/row_assignment.h"
#include "engine/batch/rows.h"
#include "engine/batch/shared_prefixes.h"
#include "plan/holdings.h"

namespace braise {
namespace {

// With this many micro-batches for each stage after the first, the pipeline's bubble is a ninth of the step.
constexpr int64_t kMicroBatchesPerStage = 8;

// Stands in for an empty micro-batch. It repeats a token of the step, so that it adds nothing to FP8's
// abs-maxima.
Row unlabelled_row(const Row& real) {
  // An image token needs its image, and is never a target.
  const int32_t id = real.images.empty() ? real.ids.front() : std::max(0, std::ranges::max(real.targets));
  return {{id}, {kNoTarget}, {1}};
}

}  // namespace

RowShare::RowShare(const Model& model, const Job& job, const FlopCounter& count_flops, RowSource rows,
                   bool training)
    : model_(model),
      rows_(std::move(rows)),
      training_(training),
      // On a GPU, shared prefixes would need an attention route that start-up has not checked.
      shares_prefixes_(may_share_prefixes(job, model.target().device.is_cpu(), training)),
      row_counts_(rows_.positions.size()) {
  if (row_counts_.empty()) return;
  const Mesh& mesh = model.target().mesh;
  const Range part = share_of(rows_.positions.size(), mesh.size(), mesh.rank());
  for (int64_t index = part.begin; index < part.end; ++index)
    row_counts_[index] =
        measure(rows_.read(rows_.positions.begin + index), model.architecture().sliding_window);
  // A row's counts are zero on all ranks but one, so summing their bits as integers copies them to all.
  constexpr int64_t kWords = sizeof(TokenCounts) / sizeof(int64_t);
  mesh.hosts.all_reduce_(at::from_blob(row_counts_.data(), {rows_.positions.size() * kWords}, at::kLong));
  for (const TokenCounts& row : row_counts_) counts_ += row;

  const std::vector<RowSize> sizes = c10::fmap(
      row_counts_, [&](const TokenCounts& row) { return RowSize{row.tokens, row.images, count_flops(row)}; });
  const int64_t lanes = training ? lane_count(job) : 1;
  const MicroBatchCapacity capacity{
      .rows = training ? std::max<int64_t>(1, job.batch.micro_rows / lanes) : job.validation.micro_rows,
      .row_tokens = room_of_a_row(job, model.target().device.is_cpu()),
      .row_images = std::max<int64_t>(1, job.data.images_per_row),
      .in_grid = training && model.architecture().experts > 0};
  const int64_t fewest = lanes * std::max<int64_t>(1, kMicroBatchesPerStage * (mesh.layout.pipeline - 1));
  own_ = assign_rows(sizes, mesh.layout.data(), capacity, fewest)[mesh.coordinates.data];
}

MicroBatch RowShare::micro_batch(int64_t index) const {
  std::vector<Row> rows;
  std::vector<int64_t> positions;
  RowValues values;
  for (const int64_t row : own_[index]) {
    rows.push_back(rows_.read(positions.emplace_back(rows_.positions.begin + row)));
    for (const auto& [name, own] : rows_.values ? rows_.values(positions.back()) : RowValues())
      values[name].insert(values[name].end(), own.begin(), own.end());
  }
  if (rows.empty()) rows.push_back(unlabelled_row(rows_.read(positions.emplace_back(rows_.positions.begin))));
  MicroBatch batch = make_micro_batch(rows, positions, model_, training_, shares_prefixes_);
  for (const auto& [name, all] : values) batch.values[name] = on_device(all, model_.target().device);
  return batch;
}

}  // namespace braise
