// The pipeline schedule of the micro-batches, then one reduction of the loss and the norm, then the update.
#include "engine/train/step.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "base/system/activity.h"
#include "engine/batch/row_share.h"
#include "engine/model/branches/router.h"
#include "engine/model/walk.h"
#include "job/job.h"

namespace braise {
namespace {

// This rank's part of the model's sum, fp64 [1]. A value that several ranks hold counts once.
Tensor sum_of_squares(const Model& model, Tensor TrainedShard::* buffer) {
  Tensor total = at::zeros({1}, model.target().options(at::kDouble));
  for (const Unit& unit : model.units()) {
    for (const Tensor& values : unit.owned_views(unit.trained().*buffer))
      model.target().kernels.add_squares_(total, values);
  }
  return total;
}

void update_weights(Model& model, Optimizer& optimizer, const OptimizerStep& step) {
  RECORD_USER_SCOPE("optimizer");
  for (Unit& unit : model.units()) {
    if (!unit.is_trained()) continue;
    optimizer.update(unit, step);
    unit.weights_changed();
  }
}

}  // namespace

StepResult train_step(Model& model, Objective& objective, Optimizer& optimizer, const Job& job,
                      const RecomputePlan& recompute, const FlopCounter& count_flops,
                      const Progress& progress, const TrainingRows& source,
                      const std::function<void(const char*)>& phase_ended) {
  const Mesh& mesh = model.target().mesh;
  const RowSource data{[&](int64_t position) { return source.read(position); },
                       {progress.rows, progress.rows + job.batch.global_rows}};
  const RowShare share(model, job, count_flops, objective.step_rows(model, data, progress.step),
                       /*training=*/true);
  StepResult result{share.counts(), learning_rate(job.schedule, progress.step)};
  const GradientScales scales{
      .objective = 1 / objective.denominator(result.counts),
      .routers = 1 / static_cast<double>(std::max<int64_t>(1, result.counts.labelled_tokens))};
  if (model.fp8() != nullptr) model.fp8()->begin_step(scales.objective);

  // One forward, one backward: a stage runs ahead by as many micro-batches as there are stages after it.
  const int64_t lead = std::min(share.micro_batches(), mesh.layout.pipeline - 1 - mesh.coordinates.pipeline);
  const Tensor loss = at::zeros({1 + objective.figures()}, model.target().options(at::kDouble));
  Walk walk(model, job.compute, recompute);
  for (int64_t index = 0; index < share.micro_batches() + lead; ++index) {
    MicroBatchLoss found;  // Only on the last stage, where backward takes the same micro-batch.
    if (index < share.micro_batches()) {
      found = forward_loss(objective, walk, mesh, share.micro_batch(index), scales);
      if (found.sums.defined()) loss.add_(found.sums);
      // The next stage has no gradient for us yet, even if this is the step's last micro-batch.
      if (index < lead) walk.send_held_message();
      phase_ended("forward");
    }
    if (index >= lead) {
      walk.backward(std::move(found.gradients), /*last_of_step=*/index - lead == share.micro_batches() - 1);
      phase_ended("backward");
    }
  }
  walk.finish();

  const Tensor& routing = model.routing_totals();
  std::vector<Tensor> sums = {sum_of_squares(model, &TrainedShard::gradient), loss};
  if (routing.defined()) sums.push_back(routing.flatten());
  const Tensor totals = at::cat(sums);
  mesh.world.all_reduce_(totals);
  // Adding 0 x loss makes the norm NaN if the loss is not finite, so that the optimizer skips the update.
  const Tensor squared_norm = totals.narrow(0, 0, 1) + totals.narrow(0, 1, 1) * 0;
  const int64_t update = progress.step + 1 - std::ssize(progress.skipped_steps);
  update_weights(model, optimizer, {result.learning_rate, update, squared_norm});
  phase_ended("optimizer");
  const Activity waiting("the end of the step", Activity::Kind::kWaiting);
  const Tensor on_host = totals.cpu();
  result.gradient_norm = std::sqrt(on_host.const_data_ptr<double>()[0]);
  result.loss = on_host.const_data_ptr<double>()[1] * scales.objective;
  if (routing.defined() && share.micro_batches() > 0) {
    routing.zero_();
    result.metrics = routing_metrics(on_host.slice(0, 1 + loss.size(0)).view(routing.sizes()),
                                     job.router.balancing, result.counts.labelled_tokens);
  }
  result.metrics.update(
      objective.metrics({on_host.const_data_ptr<double>() + 2, static_cast<size_t>(objective.figures())}));
  if (model.fp8() != nullptr)
    result.is_finite() && share.micro_batches() > 0 ? model.fp8()->end_step() : model.fp8()->forget_step();
  return result;
}

bool weights_are_finite(const Model& model) {
  const Tensor total = sum_of_squares(model, &TrainedShard::master);
  model.target().mesh.world.all_reduce_(total);
  return std::isfinite(total.item<double>());
}

}  // namespace braise
