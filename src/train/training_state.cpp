#include "train/training_state.h"

#include "base/hash.h"
#include "train/stored_weights.h"

namespace braise {
namespace {

constexpr const char* kSliceFile = "rank_0.safetensors";

struct State {
  std::string tensor;
  std::string state;
  Tensor values;  // A view of the live buffer.
};

std::vector<State> list_state(Model& model) {
  std::vector<State> states;
  model.for_each_tensor([&](Unit& unit, const WeightInfo& weight, const TensorInfo& tensor) {
    if (weight.storage != Storage::kTrainable) return;
    states.push_back({tensor.name, "weight", unit.view(unit.trained().master, tensor)});
    states.push_back({tensor.name, "exp_avg", unit.view(unit.trained().exp_avg, tensor)});
    states.push_back({tensor.name, "exp_avg_sq", unit.view(unit.trained().exp_avg_sq, tensor)});
  });
  if (model.fp8() != nullptr) {
    for (const auto& [name, history] : model.fp8()->histories())
      states.push_back({name, "amax_history", history});
  }
  return states;
}

}  // namespace

void save_training_state(Model& model, Manifest manifest, const fs::path& folder) {
  const std::vector<State> states = list_state(model);
  std::vector<StoredTensor> declared;
  declared.reserve(states.size());
  for (const State& state : states) {
    declared.push_back({fmt::format("{}/{}", state.state, state.tensor), "F32", state.values.sizes().vec()});
  }
  AtomicDirectory directory(folder);
  SafetensorsWriter writer(directory.staging() / kSliceFile, declared);
  for (size_t index = 0; index < states.size(); ++index) {
    const Tensor on_host = states[index].values.cpu();
    const std::string_view bytes(static_cast<const char*>(on_host.const_data_ptr()), on_host.nbytes());
    writer.write(bytes);
    const std::vector<int64_t>& shape = declared[index].shape;
    manifest.slices.push_back({.tensor = states[index].tensor,
                               .state = states[index].state,
                               .tensor_shape = shape,
                               .offset = std::vector<int64_t>(shape.size()),
                               .shape = shape,
                               .file = kSliceFile,
                               .key = declared[index].name,
                               .checksum = hash_hex(bytes)});
  }
  writer.commit();
  write_manifest(directory.staging(), manifest);
  directory.commit();
}

void load_optimizer_state(Model& model, const OpenCheckpoint& checkpoint) {
  const SliceReader reader(checkpoint);
  for (const State& state : list_state(model)) {
    if (state.state != "weight") reader.read_into(state.values, state.tensor, state.state);
  }
  if (model.fp8() != nullptr) model.fp8()->update_scales();
}

}  // namespace braise
