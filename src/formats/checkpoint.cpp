// Writes and verifies manifests, and tells a checkpoint's files and folders from any others.
#include "formats/checkpoint.h"

#include <map>
#include <ranges>

#include "base/hash.h"
#include "base/numbers.h"
#include "formats/run_names.h"
#include "formats/safetensors.h"

namespace braise {

void to_json(Json& json, const Slice& slice) {
  const auto& [tensor, state, tensor_shape, offset, shape, file, key, checksum, dtype] = slice;
  json = {{"tensor", tensor}, {"state", state},      {"tensor_shape", tensor_shape},
          {"offset", offset}, {"shape", shape},      {"file", file},
          {"key", key},       {"checksum", checksum}};
  if (dtype != kFloat32State.dtype) json["dtype"] = dtype;
}

void from_json(const Json& json, Slice& slice) {
  slice = {json.at("tensor"), json.at("state"),    json.at("tensor_shape"),
           json.at("offset"), json.at("shape"),    json.at("file"),
           json.at("key"),    json.at("checksum"), json.value("dtype", kFloat32State.dtype)};
}

BRAISE_JSON_FIELDS(Progress, step, rows, tokens, skipped_steps, baseline, validations, objective)

namespace {

constexpr int kCheckpointVersion = 1;
constexpr size_t kMaxManifestBytes = size_t{2} << 30;

bool fits(const Slice& slice) {
  if (slice.offset.size() != slice.tensor_shape.size() || slice.shape.size() != slice.tensor_shape.size())
    return false;
  for (size_t axis = 0; axis < slice.shape.size(); ++axis) {
    if (slice.offset[axis] < 0 || slice.shape[axis] < 0 ||
        slice.shape[axis] > slice.tensor_shape[axis] - slice.offset[axis]) {
      return false;
    }
  }
  return !fs::path(slice.file).has_parent_path();
}

// Called for every checkpoint at every save, so it stops at the first file of slices.
bool is_saved(const fs::path& folder) {
  for (const auto& entry : folder_entries(folder)) {
    if (entry.path().extension() == ".safetensors" && is_checkpoint_file(entry.path().filename()))
      return true;
  }
  return !own_checkpoint_files(folder).unchanged.empty();
}

// The checksum was right, so a job that cannot be read is not damaged: a newer Braise wrote it.
Job job_of_whole_manifest(const Json& job, const fs::path& path) {
  try {
    return job_from_json(job, path.string());
  } catch (const InputError& error) {
    fail("{} was written by a newer Braise; update Braise. {}", path.string(), error.what());
  }
}

}  // namespace

Json slices_to_json(const std::vector<Slice>& slices) {
  return slices;
}

std::vector<Slice> slices_from_json(const Json& json) {
  return json.get<std::vector<Slice>>();
}

fs::path manifest_path(const fs::path& checkpoint) {
  return checkpoint / kManifestFile;
}

void write_manifest(const fs::path& checkpoint, const Manifest& manifest) {
  Json json = {{"version", kCheckpointVersion},
               {"progress", manifest.progress},
               {"frozen_checksum", manifest.frozen_checksum},
               {"job", job_to_json(manifest.job)},
               {"metrics", manifest.metrics},
               {"slices", manifest.slices}};
  json["checksum"] = hash_hex(json_text(json));
  write_file(manifest_path(checkpoint), json_text(json));
}

std::string read_manifest_text(const fs::path& checkpoint) {
  const fs::path path = manifest_path(checkpoint);
  if (!fs::exists(path)) {
    refuse(
        "{} is not a checkpoint: it has no {}. A checkpoint is a folder such as checkpoints/sharded/step_10",
        checkpoint.string(), kManifestFile);
  }
  return read_file(path, kMaxManifestBytes);
}

Manifest parse_manifest(std::string_view text, const fs::path& checkpoint) {
  const fs::path path = manifest_path(checkpoint);
  Json json = parse_json(text, path.string());
  try {
    const int version = json.at("version");
    const std::string checksum = json.value("checksum", "");
    json.erase("checksum");
    const bool whole = checksum == hash_hex(json_text(json));
    // Not an InputError: callers skip a damaged checkpoint, and must not skip a newer one.
    if (whole && version > kCheckpointVersion) {
      fail("{} has format version {}, and this Braise reads up to {}; update Braise", path.string(), version,
           kCheckpointVersion);
    }
    if (!whole) refuse("{} is damaged: its checksum is wrong", path.string());
    Manifest manifest{job_of_whole_manifest(json.at("job"), path), json.at("progress").get<Progress>(),
                      json.at("frozen_checksum").get<std::string>(),
                      json.at("slices").get<std::vector<Slice>>(), json.value("metrics", Json::object())};
    for (const Slice& slice : manifest.slices) {
      if (!fits(slice)) refuse("{} is damaged: a slice lies outside {}", path.string(), slice.tensor);
    }
    return manifest;
  } catch (const Json::exception& error) {
    refuse("{} is damaged: {}", path.string(), error.what());
  }
}

void verify_slices(const fs::path& checkpoint, const std::vector<Slice>& slices) {
  std::map<std::string, TensorFiles> files;
  for (const Slice& slice : slices) {
    const fs::path path = checkpoint / slice.file;
    const TensorFiles& file = files.try_emplace(slice.file, std::vector{path}).first->second;
    const auto stored = file.tensors().find(slice.key);
    if (stored == file.tensors().end() || stored->second.dtype != slice.dtype ||
        stored->second.shape != slice.shape || hash_hex(stored->second.bytes) != slice.checksum) {
      refuse("{} is damaged: {} does not match its checksum", path.string(), slice.key);
    }
    file.release_pages();
  }
}

std::optional<double> monitored_value(const Manifest& manifest, Monitor monitor) {
  if (monitor == Monitor::kStep) return static_cast<double>(manifest.progress.step);
  const Json value = manifest.metrics.value(Json(monitor).get<std::string>(), Json());
  return value.is_number() ? std::optional(value.get<double>()) : std::nullopt;
}

fs::path checkpoint_path(const Job& job, int64_t step) {
  return fs::path(job.checkpoint.dir) / kCheckpointFolders[job.lora ? 1 : 0] /
         fmt::format("{}{}", kCheckpointPrefix, step);
}

std::optional<int64_t> checkpoint_step(const fs::path& checkpoint) {
  const std::string name = checkpoint.filename();
  if (!name.starts_with(kCheckpointPrefix)) return std::nullopt;
  return parse_number<int64_t>(name.substr(std::string_view(kCheckpointPrefix).size()));
}

bool is_checkpoint_file(const fs::path& name) {
  // On SageMaker it also holds the metrics so far, and the service marks each file that it has copied.
  if (name.extension().string().starts_with(".sagemaker-")) return is_checkpoint_file(name.stem());
  const std::string stem = name.stem();
  return !name.has_parent_path() &&
         (name == kManifestFile || name == kUnconfirmedMark || name == kMetricsFile ||
          (name.extension() == ".safetensors" && stem.starts_with("rank_") &&
           parse_number<int64_t>(stem.substr(5))));
}

OwnFiles own_checkpoint_files(const fs::path& checkpoint) {
  OwnFiles own;
  bool has_slices = false;
  for (const fs::path& file : list_files(checkpoint)) {
    if (is_checkpoint_file(file)) own.unchanged.insert(file);
    has_slices |= is_checkpoint_file(file) && file.extension() == ".safetensors";
  }
  const auto has_our_manifest = [&] {
    const MappedFile manifest(manifest_path(checkpoint));
    return manifest.bytes().empty() || manifest.bytes().find("\"frozen_checksum\"") != std::string_view::npos;
  };
  return has_slices || unless_refused(has_our_manifest).value_or(false) ? own : OwnFiles();
}

std::vector<fs::path> list_checkpoints(const fs::path& checkpoint_dir) {
  std::multimap<int64_t, fs::path, std::greater<>> by_step;
  for (const char* kind : kCheckpointFolders) {
    for (const auto& entry : folder_entries(checkpoint_dir / kind)) {
      const std::optional<int64_t> step = checkpoint_step(entry.path());
      if (step && is_saved(entry.path())) by_step.emplace(*step, entry.path());
    }
  }
  const auto paths = std::views::values(by_step);
  return {paths.begin(), paths.end()};
}

fs::path export_path(const Job& job, int64_t step) {
  if (step == job.max_steps && !job.checkpoint.final_export_dir.empty())
    return job.checkpoint.final_export_dir;
  return fs::path(job.checkpoint.dir) / kExportFolders[job.lora ? 1 : 0] /
         fmt::format("{}{}", kExportPrefix, step);
}

}  // namespace braise
