// A checkpoint is a folder with manifest.json and safetensors files. The manifest lists slices of named
// tensors, so it does not depend on the layout that wrote it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "formats/ownership.h"
#include "job/job.h"

namespace braise {

// A run's first checkpoint holds this empty file until it has been published on every disk.
inline constexpr const char* kUnconfirmedMark = ".unconfirmed";

// A box within a tensor.
struct Slice {
  std::string tensor;  // The Hugging Face name.
  std::string state;   // "weight", "amax_history", or a name from optimizer_state().
  std::vector<int64_t> tensor_shape;
  std::vector<int64_t> offset;
  std::vector<int64_t> shape;
  std::string file;
  std::string key;  // Its name within the file.
  std::string checksum;
  std::string dtype = kFloat32State.dtype;  // The manifest leaves out this default.
};

struct Progress {
  int64_t step = 0;                    // completed
  int64_t rows = 0;                    // consumed: the position in the data order
  int64_t tokens = 0;                  // without padding
  std::vector<int64_t> skipped_steps;  // Those that were not finite, and so changed no weight.
  Json baseline;                       // The starting model's figures, as in Outcome. Null if it had none.
  Json validations = Json::array();    // The `step` and the figures of each so far.
  Json objective;                      // Its state, such as the answers of a batch that has updates left.
};

struct Manifest {
  Job job;  // With step counts and precision settled.
  Progress progress;
  std::string frozen_checksum;  // Of the weights that are not trained, and so not saved.
  std::vector<Slice> slices;
  Json metrics = Json::object();  // Those of its step that can rank it, where that had them.
};

Json slices_to_json(const std::vector<Slice>& slices);
std::vector<Slice> slices_from_json(const Json& json);

fs::path manifest_path(const fs::path& checkpoint);
void write_manifest(const fs::path& checkpoint, const Manifest& manifest);
std::string read_manifest_text(const fs::path& checkpoint);
Manifest parse_manifest(std::string_view text, const fs::path& checkpoint);
inline Manifest read_manifest(const fs::path& checkpoint) {
  return parse_manifest(read_manifest_text(checkpoint), checkpoint);
}

// Reads the slices and refuses at the first whose checksum or shape is wrong.
void verify_slices(const fs::path& checkpoint, const std::vector<Slice>& slices);

// What ranks the checkpoint; see job/save_policy.h. Nothing if its step had no such value.
std::optional<double> monitored_value(const Manifest& manifest, Monitor monitor);

// From the folder's name.
std::optional<int64_t> checkpoint_step(const fs::path& checkpoint);

fs::path checkpoint_path(const Job& job, int64_t step);

// Whether a save writes a file of this name.
bool is_checkpoint_file(const fs::path& name);

// Those of the folder's files. None if its manifest is some other program's.
OwnFiles own_checkpoint_files(const fs::path& checkpoint);

// The checkpoints under a job's checkpoint.dir, newest first. A folder that only has the name of one is not
// among them.
std::vector<fs::path> list_checkpoints(const fs::path& checkpoint_dir);

// Where the export of `step` goes. For LoRA this is the adapter, with the merged model in final-model/ inside
// it.
fs::path export_path(const Job& job, int64_t step);

}  // namespace braise
