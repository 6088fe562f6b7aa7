#include "train/step.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include <cmath>

#include "job/schedule.h"
#include "train/micro_batch.h"
#include "train/rows.h"
#include "train/walk.h"

namespace braise {
namespace {

// fp64 [1]. A tied weight lives in one unit, so it counts once.
Tensor sum_of_squares(const Model& model, Tensor AdamBuffers::* buffer) {
  Tensor total = at::zeros({1}, model.placement().options(at::kDouble));
  for (const Unit& unit : model.units()) {
    if (unit.is_trained()) model.placement().kernels.add_squares_(total, unit.trained().*buffer);
  }
  return total;
}

// Returns the squared norm of the gradient.
Tensor update_weights(Model& model, const OptimizerSpec& optimizer, double learning_rate, int64_t step) {
  RECORD_USER_SCOPE("optimizer");
  Tensor squared_norm = sum_of_squares(model, &AdamBuffers::gradient);
  const AdamStep settings{learning_rate,
                          optimizer.beta1,
                          optimizer.beta2,
                          optimizer.epsilon,
                          optimizer.weight_decay,
                          optimizer.clip_norm,
                          step};
  for (const Unit& unit : model.units()) {
    if (unit.is_trained()) model.placement().kernels.adamw_(unit.trained(), settings, squared_norm);
  }
  if (model.fp8() != nullptr) model.fp8()->end_step();
  return squared_norm;
}

}  // namespace

StepResult train_step(Model& model, const Job& job, const Progress& progress, const std::vector<Row>& rows,
                      const std::function<void(const char*)>& phase_ended) {
  StepResult result{measure(rows), learning_rate(job.schedule, progress.step)};
  // Dividing once by the whole step's count makes every token weigh the same, however the rows are grouped.
  const double per_token = 1 / static_cast<double>(std::max<int64_t>(1, result.workload.labelled_tokens));
  const Tensor loss = at::zeros({1}, model.placement().options(at::kDouble));
  for (int64_t first = 0; first < std::ssize(rows); first += job.batch.micro_rows) {
    const auto micro_rows =
        std::span(rows).subspan(first, std::min(job.batch.micro_rows, std::ssize(rows) - first));
    const MicroBatch batch = make_training_batch(micro_rows, progress.rows + first, model);
    loss.add_(walk_forward_and_backward(model,
                                        {.batch = batch, .training = true, .gradient_scale = per_token},
                                        job.compute, [&] { phase_ended("forward"); }));
    phase_ended("backward");
  }
  const Tensor squared_norm = update_weights(model, job.optimizer, result.learning_rate, progress.step + 1);
  phase_ended("optimizer");
  const Tensor on_host = at::cat({loss, squared_norm}).cpu();
  result.loss = on_host.const_data_ptr<double>()[0] * per_token;
  result.gradient_norm = std::sqrt(on_host.const_data_ptr<double>()[1]);
  return result;
}

bool weights_are_finite(const Model& model) {
  return std::isfinite(sum_of_squares(model, &AdamBuffers::master).item<double>());
}

}  // namespace braise
