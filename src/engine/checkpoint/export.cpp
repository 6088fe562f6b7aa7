// Assembles each tensor in its file's layout, merges adapters, and publishes the folder.
#include "engine/checkpoint/export.h"

#include <ATen/ATen.h>

#include "engine/model/file_layout.h"
#include "formats/adapter_folder.h"
#include "formats/events.h"
#include "formats/exports/exports.h"
#include "formats/exports/model_card.h"
#include "formats/image_settings.h"
#include "formats/safetensors.h"

namespace braise {
namespace {

constexpr int64_t kMaxFileBytes = 5'000'000'000;
constexpr size_t kMaxAssetBytes = size_t{1} << 30;

// Folds an adapter into the base's tensors.
class AdapterMerger {
 public:
  AdapterMerger(const Job& job, const TensorReader& read)
      : lora_(job.lora.value()), read_(read), tables_(tables_of(job.model.architecture)) {
    for (const TensorInfo& tensor :
         list_tensors(describe_model(job.model.architecture, lora_), Storage::kTrainable))
      tensors_[tensor.name] = tensor;
  }

  Tensor operator()(const TensorInfo& tensor) const {
    Tensor merged = read_(tensor);
    if (!tensor.file_name().ends_with(".weight")) return merged;
    const auto find = [&](AdapterTensor kind) {
      const auto found = tensors_.find(adapter_tensor_name(tensor, kind));
      return found == tensors_.end() ? Tensor() : read_(found->second).to(merged.device(), at::kFloat);
    };
    const bool is_embedding = tensor.name == tables_.embedding.name;
    if (const Tensor rows = find(AdapterTensor::kTokenRows); rows.defined()) {
      const Tensor ids = on_device(is_embedding ? lora_.input_tokens : lora_.output_tokens, merged.device());
      return merged.to(at::kFloat).index_copy(0, ids.to(at::kLong), rows);
    }
    const Tensor a = find(is_embedding ? AdapterTensor::kEmbeddingA : AdapterTensor::kA);
    if (!a.defined()) return merged;
    const Tensor b = find(is_embedding ? AdapterTensor::kEmbeddingB : AdapterTensor::kB);
    merged = at::addmm(merged.to(at::kFloat), is_embedding ? a : b, is_embedding ? b.t() : a, 1,
                       adapter_on(lora_, tensor).value().scale);
    if (!lora_.dora) return merged;
    const int64_t axis = is_embedding ? 0 : 1;
    return merged.mul_(
        (find(AdapterTensor::kMagnitude) / dora_norms(merged, axis, nullptr, at::kFloat)).unsqueeze(axis));
  }

 private:
  const LoraSpec& lora_;
  const TensorReader& read_;
  Tables tables_;
  std::map<std::string, TensorInfo> tensors_;
};

// One tensor of the files, on the host.
Tensor assemble(const std::vector<TensorInfo>& parts, const TensorReader& read, at::ScalarType dtype) {
  const TensorInfo& first = parts.front();
  if (parts.size() == 1) return transpose_as_in_file(read(first).to(dtype).cpu(), first).contiguous();
  Tensor in_file = at::empty(first.file_shape(), dtype);
  for (const TensorInfo& part : parts) {
    rows_in_file(transpose_as_in_file(in_file, part), part)
        .copy_(read(part).unflatten(0, {part.file_layout.groups, -1}));
  }
  return in_file;
}

void write_tensors(const fs::path& path, const std::vector<TensorInfo>& tensors, const TensorReader& read,
                   at::ScalarType dtype,
                   const std::function<std::string(const TensorInfo&)>& name = &TensorInfo::file_name) {
  const std::vector<std::vector<TensorInfo>> groups = group_by_file_name(tensors);
  const auto declare = [&](const std::vector<TensorInfo>& parts) {
    return StoredTensor{name(parts.front()), dtype == at::kFloat ? "F32" : "BF16",
                        parts.front().file_shape()};
  };
  SafetensorsWriter writer(path, c10::fmap(groups, declare));
  for (const std::vector<TensorInfo>& parts : groups) writer.write(bytes_of(assemble(parts, read, dtype)));
  writer.commit();
}

void write_weight_files(const fs::path& folder, const std::vector<TensorInfo>& tensors,
                        const TensorReader& read, at::ScalarType dtype) {
  std::vector<std::vector<TensorInfo>> files;
  int64_t file_bytes = 0;
  int64_t total_bytes = 0;
  for (const TensorInfo& tensor : tensors) {
    const int64_t bytes = tensor.size() * static_cast<int64_t>(at::elementSize(dtype));
    if (files.empty() || (tensor.file_layout.first_row == 0 && file_bytes + bytes > kMaxFileBytes)) {
      files.emplace_back();
      file_bytes = 0;
    }
    files.back().push_back(tensor);
    file_bytes += bytes;
    total_bytes += bytes;
  }
  if (files.size() == 1) return write_tensors(folder / "model.safetensors", tensors, read, dtype);

  Json weight_map = Json::object();
  for (size_t index = 0; index < files.size(); ++index) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, files.size());
    write_tensors(folder / name, files[index], read, dtype);
    for (const TensorInfo& tensor : files[index]) weight_map[tensor.file_name()] = name;
  }
  write_json(folder / "model.safetensors.index.json",
             {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", weight_map}});
}

fs::path model_within(const fs::path& export_folder, const Job& job) {
  return job.lora ? export_folder / kMergedFolder : export_folder;
}

void point_link(const fs::path& link, const fs::path& target) {
  if (fs::exists(link) && !fs::is_symlink(link)) fs::rename(link, path_for_kept_files(link));
  replace_symlink(link, target);
}

void copy_assets(const fs::path& folder, const Job& job) {
  if (job.model.assets_dir.empty()) return;
  for (const auto& entry : fs::directory_iterator(job.model.assets_dir)) {
    if (entry.is_regular_file())
      write_file(folder / entry.path().filename(), read_file(entry, kMaxAssetBytes));
  }
}

}  // namespace

TensorReader with_frozen_tensors(const Job& job, TensorReader trained, const StoredWeights& stored,
                                 bool as_trained) {
  std::map<std::string, Storage> frozen;
  for (const Storage storage : {Storage::kFrozen, Storage::kNf4}) {
    for (const TensorInfo& tensor : list_tensors(describe_model(job.model.architecture, job.lora), storage)) {
      frozen[tensor.name] = storage;
    }
  }
  return [frozen, trained = std::move(trained), &stored, as_trained](const TensorInfo& tensor) {
    const auto found = frozen.find(tensor.name);
    if (found == frozen.end()) return trained(tensor);
    return as_trained ? stored.read_as_trained(tensor, found->second)
                      : stored.read(tensor, whole_box(tensor.shape));
  };
}

void write_model(const fs::path& folder, const Job& job, const TensorReader& read, at::ScalarType dtype) {
  const Architecture& architecture = job.model.architecture;
  copy_assets(folder, job);
  write_weight_files(folder, list_tensors(describe_model(architecture, std::nullopt), Storage::kTrainable),
                     job.lora ? TensorReader(AdapterMerger(job, read)) : read, dtype);
  Json config = config_from_architecture(architecture, job.model.config);
  // transformers 5 reads the first and 4 the second.
  config["dtype"] = dtype == at::kFloat ? "float32" : "bfloat16";
  config["torch_dtype"] = config["dtype"].get<std::string>();
  write_json(folder / "config.json", config);
  write_image_settings(folder, architecture);
}

void write_adapter(const fs::path& folder, const Job& job, const TensorReader& read) {
  copy_assets(folder, job);
  const LoraSpec& lora = job.lora.value();
  write_tensors(folder / kAdapterWeights, adapter_tensors(lora, job.model.architecture), read, at::kFloat,
                [&](const TensorInfo& tensor) { return name_in_adapter(lora, tensor); });
  write_adapter_config(folder, lora, job.model);
}

void publish_export(const Job& job, const Outcome& outcome, const TensorReader& read, at::ScalarType dtype) {
  const int64_t step = outcome.step;
  const std::string owner = run_identity(job);
  const fs::path wanted = export_path(job, step);
  AtomicDirectory directory(wanted);
  if (job.lora) {
    write_adapter(directory.staging(), job, read);
    write_file(directory.staging() / kModelCard, model_card(job, outcome, /*is_adapter=*/true));
  }
  write_model(model_within(directory.staging(), job), job, read, dtype);
  write_file(model_within(directory.staging(), job) / kModelCard,
             model_card(job, outcome, /*is_adapter=*/false));
  write_export_record(directory.staging(), owner);

  fs::path folder = wanted;
  if (wanted == job.checkpoint.final_export_dir && export_owner(wanted).value_or(owner) != owner) {
    // The export goes beside the other run's, since the staged files are on that disk already.
    folder = fmt::format("{}-{:.8}", wanted.string(), owner);
    AtomicDirectory beside(folder);
    fs::rename(directory.staging(), beside.staging());
    replace_export(folder, owner, beside);
    emit_message(
        "warning",
        fmt::format("another run has exported to {} since this one began, so this one's export is in {}",
                    wanted.string(), folder.string()));
  } else if (const auto kept = replace_export(folder, owner, directory)) {
    emit_message("note", fmt::format("files in {} that this run cannot replace are now in {}",
                                     folder.string(), kept->string()));
  }

  Json event = {{"step", step}, {"path", model_within(folder, job).string()}};
  if (job.lora) {
    point_link(fs::path(job.output.run_dir) / kAdapterLink, folder);
    event["adapter"] = folder.string();
  }
  point_link(fs::path(job.output.run_dir) / kModelLink, model_within(folder, job));
  emit("export", event);
}

bool is_published(const Job& job, int64_t step) {
  std::error_code absent;
  const fs::path model = model_within(export_path(job, step), job);
  if (!fs::equivalent(fs::path(job.output.run_dir) / kModelLink, model, absent)) return false;
  // A final folder's name has no step, so it may hold the export of an earlier end.
  return job.checkpoint.final_export_dir.empty() ||
         fs::last_write_time(model / "config.json", absent) >=
             fs::last_write_time(manifest_path(checkpoint_path(job, step)), absent);
}

}  // namespace braise
