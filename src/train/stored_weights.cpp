#include "train/stored_weights.h"

#include <ATen/ATen.h>

#include <cmath>
#include <cstring>

#include "base/hash.h"
#include "base/random.h"
#include "formats/model_folder.h"

namespace braise {
namespace {

// A copy, because mapped bytes need not be aligned, and so that their pages can be given back.
Tensor copy_of(const StoredTensor& stored, const TensorFiles& files) {
  const at::ScalarType type = stored.dtype == "F32"    ? at::kFloat
                              : stored.dtype == "BF16" ? at::kBFloat16
                                                       : at::kHalf;
  Tensor tensor = at::empty(stored.shape, type);
  std::memcpy(tensor.data_ptr(), stored.bytes.data(), tensor.nbytes());
  files.release_pages();
  return tensor;
}

}  // namespace

SliceReader::SliceReader(const OpenCheckpoint& checkpoint) : checkpoint_(checkpoint) {
  for (const Slice& slice : checkpoint.manifest.slices) {
    slices_.emplace(std::pair(slice.tensor, slice.state), &slice);
    if (!files_.contains(slice.file))
      files_.emplace(slice.file, TensorFiles({checkpoint.folder / slice.file}));
  }
}

void SliceReader::read_into(const Tensor& destination, const std::string& tensor,
                            const std::string& state) const {
  int64_t covered = 0;
  const auto [first, last] = slices_.equal_range({tensor, state});
  for (auto entry = first; entry != last && destination.sizes() == entry->second->tensor_shape; ++entry) {
    const Slice& slice = *entry->second;
    Tensor box = destination;
    for (int64_t axis = 0; axis < box.dim(); ++axis)
      box = box.narrow(axis, slice.offset[axis], slice.shape[axis]);
    const TensorFiles& file = files_.at(slice.file);
    box.copy_(copy_of(file.at(slice.key), file));
    covered += box.numel();
  }
  if (covered != destination.numel()) {
    refuse("{} does not hold the {} of {} in the shape that this model needs", checkpoint_.folder.string(),
           state, tensor);
  }
}

StoredWeights::StoredWeights(const Job& job, const OpenCheckpoint* checkpoint, const Placement& placement)
    : job_(job), placement_(placement) {
  const Architecture& architecture = job.model.architecture;
  if (checkpoint != nullptr) checkpoint_.emplace(*checkpoint);
  if (job.lora && !job.lora->initial_adapter.empty() && checkpoint == nullptr) {
    check_adapter(*job.lora, architecture);
    files_.emplace_back(std::vector{fs::path(job.lora->initial_adapter) / "adapter_model.safetensors"});
  }
  if (!job.model.weights_dir.empty() && (job.lora || checkpoint == nullptr)) {
    check_model_weights(job.model.weights_dir, architecture);
    files_.push_back(TensorFiles::open_model(job.model.weights_dir));
  }
  if (job.lora) frozen_checksum_ = checksum_frozen_tensors();
  if (checkpoint == nullptr) return;

  if (checkpoint->manifest.frozen_checksum != frozen_checksum_) {
    refuse(
        "{} was trained on other base weights than those in {}; set model.hf_model_name_or_path to the "
        "original",
        checkpoint->folder.string(), job.model.weights_dir);
  }
  for (const TensorInfo& tensor : list_tensors(describe_model(architecture, job.lora), Storage::kTrainable)) {
    if (!checkpoint_->has(tensor.name, "weight")) {
      refuse("{} holds no weights for {}", checkpoint->folder.string(), tensor.name);
    }
  }
}

Tensor StoredWeights::read(const TensorInfo& tensor) const {
  if (checkpoint_ && checkpoint_->has(tensor.name, "weight")) {
    Tensor values = at::empty(tensor.shape, at::kFloat);
    checkpoint_->read_into(values, tensor.name, "weight");
    return values;
  }
  for (const TensorFiles& files : files_) {
    if (files.tensors().contains(tensor.name)) return copy_of(files.at(tensor.name), files);
  }
  return random_start(tensor);
}

Tensor StoredWeights::random_start(const TensorInfo& tensor) const {
  const at::TensorOptions options = placement_.options(at::kFloat);
  if (tensor.initial == Initial::kOnes) return at::ones(tensor.shape, options);
  if (tensor.initial == Initial::kZeros) return at::zeros(tensor.shape, options);
  const uint64_t key = random_key(job_.seed, "start " + tensor.name);
  if (tensor.initial == Initial::kNormal) {
    Tensor values = at::empty(tensor.shape, options);
    placement_.kernels.fill_normal_(values.view(-1), key, 0, job_.model.architecture.init_std);
    return values;
  }
  // torch.nn.Linear's start, which peft gives to A.
  const double bound = 1 / std::sqrt(static_cast<double>(tensor.shape[1]));
  Tensor values = at::empty(tensor.shape, at::kFloat);
  float* data = values.data_ptr<float>();
  for (int64_t index = 0; index < values.numel(); ++index) {
    data[index] =
        static_cast<float>(bound * (static_cast<double>(random_word(key, index) >> 11) * 0x1p-52 - 1));
  }
  return values;
}

std::string StoredWeights::checksum_frozen_tensors() const {
  Hasher hasher;
  if (job_.model.weights_dir.empty()) return hasher.hex();
  const TensorFiles& base = files_.back();
  for (const UnitInfo& unit : describe_model(job_.model.architecture, std::nullopt)) {
    for (const WeightInfo& weight : unit.weights) {
      for (const TensorInfo& tensor : weight.tensors) hasher.update_field(base.at(tensor.name).bytes);
      base.release_pages();
    }
  }
  return hasher.hex();
}

void load_weights(Model& model, const StoredWeights& weights) {
  model.for_each_tensor([&](Unit& unit, const WeightInfo&, const TensorInfo& tensor) {
    unit.assign(tensor, weights.read(tensor));
  });
}

}  // namespace braise
