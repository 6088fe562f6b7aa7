#pragma once

#include <map>
#include <optional>
#include <string>

#include "formats/safetensors.h"
#include "model/model.h"
#include "train/resume.h"

namespace braise {

// Puts together named tensors from a checkpoint's slices, however they were cut.
class SliceReader {
 public:
  explicit SliceReader(const OpenCheckpoint& checkpoint);

  bool has(const std::string& tensor, const std::string& state) const {
    return slices_.contains({tensor, state});
  }
  // Refuses unless the slices cover `destination`.
  void read_into(const Tensor& destination, const std::string& tensor, const std::string& state) const;

 private:
  const OpenCheckpoint& checkpoint_;
  std::multimap<std::pair<std::string, std::string>, const Slice*> slices_;
  std::map<std::string, TensorFiles> files_;
};

// A job's weights before any further training, one tensor at a time. Each comes from the first of these that
// has it: the checkpoint, the initial adapter, the model's folder, the random start.
class StoredWeights {
 public:
  // `checkpoint` may be null.
  StoredWeights(const Job& job, const OpenCheckpoint* checkpoint, const Placement& placement);

  // In its stored type, on any device.
  Tensor read(const TensorInfo& tensor) const;

  // Of the tensors that the job does not train. Refuses if the checkpoint was trained on others.
  const std::string& frozen_checksum() const { return frozen_checksum_; }

 private:
  Tensor random_start(const TensorInfo& tensor) const;
  std::string checksum_frozen_tensors() const;

  const Job& job_;
  Placement placement_;
  std::optional<SliceReader> checkpoint_;
  std::vector<TensorFiles> files_;
  std::string frozen_checksum_;
};

void load_weights(Model& model, const StoredWeights& weights);

}  // namespace braise
