#pragma once

#include <map>
#include <string>

#include "model/model.h"
#include "train/resume.h"
#include "train/stored_weights.h"

// What a checkpoint holds of a model: masters, optimizer moments and FP8 history. Frozen weights are not
// saved. Every rank calls these together.
namespace braise {

// Fills the model: trained weights, and in training their state, from `checkpoint` if it is not null.
void load_model(Model& model, const StoredWeights& weights, const OpenCheckpoint* checkpoint);

// Each rank writes the slices that it owns. The folder appears, on each disk, once all ranks' are durable.
void save_checkpoint(Model& model, Manifest manifest, const CheckpointFolder& disks, const fs::path& folder);

// One whole weight from a checkpoint, for a process that runs alone.
Tensor read_checkpoint_weight(const OpenCheckpoint& checkpoint, const TensorInfo& tensor, const Mesh& mesh);

// Brings the trained weights to rank 0, one tensor at a time.
class WeightCollector {
 public:
  explicit WeightCollector(Model& model);

  // On rank 0: any number of collect() calls, then finish().
  Tensor collect(const TensorInfo& tensor) const;
  void finish() const { mesh_.broadcast("", 0); }
  // On the others, meanwhile.
  void serve() const;

 private:
  const Mesh& mesh_;
  std::multimap<std::string, Piece> own_;
  std::multimap<std::string, std::pair<int64_t, Box>> others_;
};

}  // namespace braise
