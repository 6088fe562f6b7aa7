#include "train/training_state.h"

#include <ATen/ATen.h>

#include "base/hash.h"

namespace braise {
namespace {

// A piece of one state of one tensor, in a live buffer.
struct State {
  std::string tensor;
  std::string state;
  std::vector<int64_t> tensor_shape;
  Piece piece;
  bool owned = true;
};

std::vector<State> list_state(Model& model) {
  std::vector<State> states;
  model.for_each_tensor([&](Unit& unit, const WeightInfo& weight, const TensorInfo& tensor) {
    if (weight.storage != Storage::kTrainable) return;
    const auto add = [&](const char* state, const std::vector<Piece>& pieces) {
      for (const Piece& piece : pieces)
        states.push_back({tensor.name, state, tensor.shape, piece, unit.owns(tensor)});
    };
    add("weight", unit.weight_pieces(tensor));
    if (!unit.is_trained()) return;
    add("exp_avg", unit.pieces(tensor, unit.trained().exp_avg));
    add("exp_avg_sq", unit.pieces(tensor, unit.trained().exp_avg_sq));
  });
  if (model.fp8() == nullptr) return states;
  for (const auto& [name, history] : model.fp8()->histories()) {
    const std::vector<int64_t> shape = history.sizes().vec();
    states.push_back({name,
                      "amax_history",
                      shape,
                      {whole_box(shape), history},
                      model.placement().mesh.stage.index() == 0});
  }
  return states;
}

std::string_view bytes_of(const Tensor& on_host) {
  return {static_cast<const char*>(on_host.const_data_ptr()), on_host.nbytes()};
}

// Copies into each destination from whatever slices cover it, however they were cut.
void fill_from_slices(const std::vector<State>& destinations, const OpenCheckpoint& checkpoint,
                      const Mesh& mesh) {
  std::multimap<std::pair<std::string, std::string>, size_t> by_name;
  for (size_t index = 0; index < destinations.size(); ++index) {
    by_name.emplace(std::pair(destinations[index].tensor, destinations[index].state), index);
  }
  std::vector<int64_t> covered(destinations.size());
  std::map<std::string, TensorFiles> files;
  for (const Slice& slice : checkpoint.manifest.slices) {
    const Box held{slice.offset, slice.shape};
    const TensorFiles* file = nullptr;
    const auto read = [&] {
      file = &files.try_emplace(slice.file, std::vector{checkpoint.folder / slice.file}).first->second;
      return as_tensor(file->at(slice.key));
    };
    Tensor values;
    if (const auto sender = checkpoint.senders.find(slice.file); sender != checkpoint.senders.end()) {
      values = sender->second == mesh.rank() ? read().clone() : at::empty(slice.shape, at::kFloat);
      mesh.hosts.broadcast_(values, sender->second);
    }
    const auto [first, last] = by_name.equal_range({slice.tensor, slice.state});
    for (auto entry = first; entry != last; ++entry) {
      const State& destination = destinations[entry->second];
      const auto common = destination.tensor_shape == slice.tensor_shape
                              ? intersect(held, destination.piece.box)
                              : std::nullopt;
      if (!common) continue;
      if (!values.defined()) {
        values = read();
        // The copy that was verified may lie on another disk.
        if (mesh.size() > 1 && hash_hex(bytes_of(values)) != slice.checksum) {
          refuse("{} is damaged on the disk of rank {}", (checkpoint.folder / slice.file).string(),
                 mesh.rank());
        }
      }
      narrow_to(destination.piece.values, destination.piece.box, *common)
          .copy_(narrow_to(values, held, *common));
      covered[entry->second] += common->size();
    }
    if (file != nullptr) file->release_pages();
  }
  for (size_t index = 0; index < destinations.size(); ++index) {
    if (covered[index] == destinations[index].piece.box.size()) continue;
    refuse("{} does not hold the {} of {} in the shape that this model needs", checkpoint.folder.string(),
           destinations[index].state, destinations[index].tensor);
  }
}

std::vector<Slice> write_slices(const std::vector<State>& states, const fs::path& path) {
  std::vector<Slice> slices;
  std::vector<StoredTensor> declared;
  for (const State& state : states) {
    const Box& box = state.piece.box;
    const std::string key = fmt::format("{}/{}/{}", state.state, state.tensor, fmt::join(box.offset, ","));
    slices.push_back(
        {state.tensor, state.state, state.tensor_shape, box.offset, box.shape, path.filename(), key});
    declared.push_back({key, "F32", box.shape});
  }
  SafetensorsWriter writer(path, declared);
  for (size_t index = 0; index < states.size(); ++index) {
    const Tensor on_host = states[index].piece.values.cpu();
    writer.write(bytes_of(on_host));
    slices[index].checksum = hash_hex(bytes_of(on_host));
  }
  writer.commit();
  return slices;
}

}  // namespace

void load_model(Model& model, const StoredWeights& weights, const OpenCheckpoint* checkpoint) {
  model.for_each_tensor([&](Unit& unit, const WeightInfo& weight, const TensorInfo& tensor) {
    if (weight.storage == Storage::kTrainable && checkpoint != nullptr) return;
    if (weight.storage == Storage::kNf4) return unit.store_nf4(tensor, weights.read_quantized(tensor));
    for (const Piece& piece : unit.weight_pieces(tensor)) piece.values.copy_(weights.read(tensor, piece.box));
  });
  if (checkpoint != nullptr) {
    fill_from_slices(list_state(model), *checkpoint, model.placement().mesh);
    if (model.fp8() != nullptr) model.fp8()->histories_loaded();
  }
  std::ranges::for_each(model.units(), &Unit::masters_loaded);
}

void save_checkpoint(Model& model, Manifest manifest, const CheckpointFolder& disks, const fs::path& folder) {
  const Mesh& mesh = model.placement().mesh;
  std::optional<AtomicDirectory> directory;
  if (disks.is_keeper()) directory.emplace(folder);
  const fs::path staging =
      mesh.exchange(directory ? directory->staging().string() : "")[disks.keeper()].get<std::string>();

  std::vector<State> owned = list_state(model);
  std::erase_if(owned, [](const State& state) { return !state.owned; });
  std::vector<Slice> written;
  if (!owned.empty())
    written = write_slices(owned, staging / fmt::format("rank_{}.safetensors", mesh.rank()));
  const std::vector<Json> all = mesh.exchange(slices_to_json(written));
  if (directory) {
    for (const Json& slices : all)
      std::ranges::move(slices_from_json(slices), std::back_inserter(manifest.slices));
    write_manifest(staging, manifest);
    directory->commit();
  }
  mesh.barrier();
}

Tensor read_checkpoint_weight(const OpenCheckpoint& checkpoint, const TensorInfo& tensor, const Mesh& mesh) {
  Tensor values = at::empty(tensor.shape, at::kFloat);
  fill_from_slices({{tensor.name, "weight", tensor.shape, {whole_box(tensor.shape), values}}}, checkpoint,
                   mesh);
  return values;
}

WeightCollector::WeightCollector(Model& model) : mesh_(model.placement().mesh) {
  std::vector<Slice> described;
  for (const State& state : list_state(model)) {
    if (!state.owned || state.state != "weight") continue;
    own_.emplace(state.tensor, state.piece);
    described.push_back(
        {.tensor = state.tensor, .offset = state.piece.box.offset, .shape = state.piece.box.shape});
  }
  const std::vector<Json> all = mesh_.exchange(slices_to_json(described));
  for (int64_t rank = 1; mesh_.rank() == 0 && rank < mesh_.size(); ++rank) {
    for (const Slice& slice : slices_from_json(all[rank]))
      others_.emplace(slice.tensor, std::pair(rank, Box{slice.offset, slice.shape}));
  }
}

Tensor WeightCollector::collect(const TensorInfo& tensor) const {
  const auto [first, last] = own_.equal_range(tensor.name);
  if (first != last && first->second.box.shape == tensor.shape) return first->second.values;

  mesh_.broadcast(tensor.name, 0);
  const Box whole = whole_box(tensor.shape);
  Tensor values = at::empty(tensor.shape, at::kFloat);
  for (auto entry = first; entry != last; ++entry)
    narrow_to(values, whole, entry->second.box).copy_(entry->second.values);
  for (auto [entry, end] = others_.equal_range(tensor.name); entry != end; ++entry) {
    const auto& [rank, box] = entry->second;
    const Tensor received = at::empty(box.shape, at::kFloat);
    mesh_.hosts.start_receive_(received, rank).wait();
    narrow_to(values, whole, box).copy_(received);
  }
  return values;
}

void WeightCollector::serve() const {
  for (std::string name; !(name = mesh_.broadcast("", 0)).empty();) {
    for (auto [entry, end] = own_.equal_range(name); entry != end; ++entry) {
      mesh_.hosts.start_send(entry->second.values.cpu(), 0).wait();
    }
  }
}

}  // namespace braise
