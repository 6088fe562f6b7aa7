#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "job/tensors.h"
#include "kernels/kernels.h"

namespace braise {

// Where and how a model computes.
struct Placement {
  const Kernels& kernels;
  at::Device device;
  at::ScalarType dtype;

  at::TensorOptions options() const { return at::TensorOptions(dtype).device(device); }
  at::TensorOptions options(at::ScalarType type) const { return at::TensorOptions(type).device(device); }
};

class Unit;

// A handle on a weight. Operations keep the handle and resolve it at each use, forward and backward, and
// never keep the tensor: the buffer behind it may be freed and gathered again in between.
class Weight {
 public:
  Weight(const Unit& unit, const WeightInfo& info) : unit_(&unit), info_(&info) {}

  const WeightInfo& info() const { return *info_; }
  // In the compute type: a view, or for NF4 a fresh copy.
  Tensor value() const;
  // The fp32 view to add into. Undefined unless the weight is being trained.
  Tensor gradient() const;

 private:
  const Unit* unit_;
  const WeightInfo* info_;
};

// One block's weights in flat buffers, one for each kind of storage.
class Unit {
 public:
  // Without `training` nothing has a master, a gradient or optimizer state.
  Unit(UnitInfo info, const Placement& placement, bool training);
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;

  const UnitInfo& info() const { return info_; }
  std::optional<Weight> find(const std::string& role) const;
  Weight weight(const std::string& role) const { return find(role).value(); }

  bool is_trained() const { return trained_.master.defined(); }
  const AdamBuffers& trained() const { return trained_; }
  // The part of one of the trained() buffers that belongs to a tensor.
  Tensor view(const Tensor& buffer, const TensorInfo& tensor) const;

  // Sets a tensor from values of any floating type, on any device.
  void assign(const TensorInfo& tensor, const Tensor& values);
  // A tensor at its full precision: the master if it has one.
  Tensor read(const TensorInfo& tensor) const;

  int64_t nf4_bytes() const { return nf4_.defined() ? nf4_.numel() : 0; }

 private:
  friend class Weight;

  struct Slot {
    Storage storage;
    int64_t offset;  // in elements of its buffer
  };

  const Slot& slot(const TensorInfo& tensor) const { return slots_.at(tensor.name); }
  Nf4Tensor nf4(const TensorInfo& tensor) const;
  Tensor dequantize(const std::vector<TensorInfo>& tensors, const std::vector<int64_t>& shape) const;

  UnitInfo info_;
  Placement placement_;
  std::map<std::string, Slot> slots_;
  AdamBuffers trained_;
  Tensor frozen_;  // compute type
  Tensor nf4_;     // bytes
};

}  // namespace braise
