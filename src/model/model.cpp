#include "model/model.h"

#include "model/vocabulary_blocks.h"

namespace braise {

Model::Model(const Job& job, const Placement& placement, bool training)
    : placement_(placement), rotary_(job.model.architecture, placement.device) {
  const Architecture& architecture = job.model.architecture;
  for (UnitInfo& info : describe_model(architecture, job.lora))
    units_.emplace_back(std::move(info), placement, training);
  if (training && job.compute.fp8) {
    constexpr int64_t kLinearsPerLayer = 4;
    fp8_ = std::make_unique<Fp8Scaling>(*job.compute.fp8, placement, kLinearsPerLayer * architecture.layers);
  }
  const ModelContext context{job, placement, fp8_.get()};
  const Weight table = units_.front().weight("embedding");
  blocks_.push_back(std::make_unique<Embedding>(table, context));
  for (int64_t layer = 0; layer < architecture.layers; ++layer) {
    blocks_.push_back(std::make_unique<DecoderLayer>(units_[1 + layer], context, rotary_));
  }
  const Unit& head = units_.back();
  blocks_.push_back(
      std::make_unique<Head>(head.weight("norm"), head.find("output").value_or(table), context));
}

void Model::for_each_tensor(const std::function<void(Unit&, const WeightInfo&, const TensorInfo&)>& visit) {
  for (Unit& unit : units_) {
    for (const WeightInfo& weight : unit.info().weights) {
      for (const TensorInfo& tensor : weight.tensors) visit(unit, weight, tensor);
    }
  }
}

}  // namespace braise
