#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "model/block.h"
#include "model/decoder_layer.h"
#include "model/fp8.h"
#include "model/parameters.h"

namespace braise {

// The job's blocks in order, with the units that hold their weights. The weights start unset.
class Model {
 public:
  Model(const Job& job, const Placement& placement, bool training);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const Placement& placement() const { return placement_; }
  const std::vector<std::unique_ptr<Block>>& blocks() const { return blocks_; }
  const std::deque<Unit>& units() const { return units_; }
  Fp8Scaling* fp8() const { return fp8_.get(); }  // Null unless training in FP8.

  // Visits each Hugging Face tensor once, a tied one too.
  void for_each_tensor(const std::function<void(Unit&, const WeightInfo&, const TensorInfo&)>& visit);

 private:
  Placement placement_;
  std::deque<Unit> units_;
  std::unique_ptr<Fp8Scaling> fp8_;
  RotaryTable rotary_;
  std::vector<std::unique_ptr<Block>> blocks_;
};

}  // namespace braise
