#include "train/walk.h"

#include <ATen/record_function.h>

#include "kernels/device.h"

namespace braise {
namespace {

// What one block left for its backward, on the device or parked on the host.
class Stash {
 public:
  Tensors& tensors() { return tensors_; }

  void park() {
    for (auto entry = tensors_.begin(); entry != tensors_.end();) {
      if (!entry->second.is_contiguous()) {
        ++entry;
        continue;
      }
      parked_[entry->first] = offload(entry->second);
      entry = tensors_.erase(entry);
    }
  }

  void free_device_copies() {
    for (auto& [name, parked] : parked_) parked->release();
  }

  void prefetch() {
    if (std::exchange(prefetched_, true)) return;
    for (auto& [name, parked] : parked_) parked->prefetch();
  }

  Tensors release() {
    for (auto& [name, parked] : parked_) tensors_[name] = parked->fetch();
    parked_.clear();
    return std::exchange(tensors_, {});
  }

 private:
  Tensors tensors_;
  std::map<std::string, std::unique_ptr<Offloaded>> parked_;
  bool prefetched_ = false;
};

}  // namespace

Tensors walk_forward(const Model& model, const Pass& pass) {
  Tensors flow;
  for (const auto& block : model.blocks()) flow = block->forward(flow, pass, nullptr);
  return flow;
}

Tensor walk_forward_and_backward(const Model& model, Pass pass, const ComputeSpec& compute,
                                 const std::function<void()>& between) {
  const auto& blocks = model.blocks();
  const int64_t count = std::ssize(blocks);
  const int64_t horizon = compute.activation_horizon;
  const auto recomputed = [&](const Block& block) {
    return block.is_layer() && compute.recompute == Recompute::kFull;
  };
  pass.keep_widest = compute.recompute != Recompute::kSelective;

  std::vector<Stash> stashes(count);
  Tensors flow;
  for (int64_t index = 0; index < count; ++index) {
    RECORD_USER_SCOPE("block forward");
    Block& block = *blocks[index];
    // A layer's copy to the host overlaps the horizon - 1 layers after it.
    if (index >= horizon) stashes[index - horizon].free_device_copies();
    Tensors& saved = stashes[index].tensors();
    if (recomputed(block)) saved = flow;
    flow = block.forward(flow, pass, recomputed(block) ? nullptr : &saved);
    // The last layers' activations are needed first, and stay.
    if (compute.offload_activations && block.is_layer() && index + horizon < count - 1) stashes[index].park();
  }
  Tensor loss = take(flow, "loss");
  between();

  for (int64_t index = count - 1; index >= 0; --index) {
    RECORD_USER_SCOPE("block backward");
    Block& block = *blocks[index];
    for (int64_t next = index; next >= 0 && next > index - horizon; --next) stashes[next].prefetch();
    Tensors saved = stashes[index].release();
    if (recomputed(block)) block.forward(std::exchange(saved, {}), pass, &saved);
    flow = block.backward(std::move(flow), std::move(saved), pass);
  }
  return loss;
}

}  // namespace braise
