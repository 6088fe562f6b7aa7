// Compares a folder's tensors with the model's description, and fingerprints them.
#include "formats/model_folder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "arch/adapters.h"
#include "arch/family.h"
#include "arch/vision.h"
#include "base/hash.h"
#include "base/numbers.h"
#include "formats/run_names.h"

namespace braise {
namespace {

constexpr size_t kNamesShown = 4;
// Older checkpoints stored the rotary frequencies and causal masks, which follow from the configuration. FP8
// ones may have scales for activations, which training does not quantize by.
constexpr std::string_view kBuffers[] = {
    "rotary_emb.inv_freq",    ".attn.bias",        ".attn.masked_bias", ".attention.bias",
    ".attention.masked_bias", ".activation_scale", ".input_scale"};

void add_names(Problems& problems, const fs::path& folder, std::string_view what,
               std::vector<std::string> names) {
  if (names.empty()) return;
  const size_t count = names.size();
  names.resize(std::min(count, kNamesShown));
  problems.add("{}: {}: {}{}", folder.string(), what, fmt::join(names, ", "),
               count > kNamesShown ? fmt::format(" and {} more", count - kNamesShown) : "");
}

// Heads that predict further tokens would be stale after training, so they are neither read nor exported.
bool is_passed_over(const std::string& name, const Architecture& architecture) {
  const auto ends_name = [&](std::string_view buffer) { return name.ends_with(buffer); };
  if (std::ranges::any_of(kBuffers, ends_name) || name.starts_with("mtp.")) return true;
  constexpr std::string_view kLayers = "model.layers.";
  const auto ignores = family_of(architecture).ignores;
  const size_t at = name.find(kLayers);
  if (ignores == nullptr || at == std::string::npos) return false;
  const std::string_view rest = std::string_view(name).substr(at + kLayers.size());
  const size_t dot = rest.find('.');
  const std::optional<int64_t> layer = parse_number<int64_t>(rest.substr(0, dot));
  return layer && ignores(architecture, *layer, rest.substr(dot + 1));
}

}  // namespace

std::vector<const StoredTensor*> tower_tensors(const TensorFiles& files, const Architecture& architecture) {
  std::vector<const StoredTensor*> tensors;
  if (architecture.wrapper.empty()) return tensors;
  for (const auto& [name, tensor] : files.tensors()) {
    const std::string loaded = name_in_loaded_model(name);
    if (!loaded.starts_with("model.language_model.") && !loaded.starts_with("lm_head.") &&
        !name.starts_with("mtp."))
      tensors.push_back(&tensor);
  }
  return tensors;
}

void check_tensors(const fs::path& folder, const FindStored& find, const std::vector<TensorInfo>& expected,
                   std::set<std::string> unused, const Json& config) {
  const std::array<int64_t, 2> block = fp8_block(config);
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::vector<std::string> mistyped;
  for (const std::vector<TensorInfo>& parts : group_by_file_name(expected)) {
    const StoredForm form = find_form(find, parts.front());
    if (form.pieces.empty() && (missing.empty() || missing.back() != form.name)) missing.push_back(form.name);
    if (form.is_stack && parts.front().slice->index > 0) continue;
    for (const StoredPiece& piece : form.pieces) {
      unused.erase(piece.values->name);
      if (piece.scales != nullptr) unused.erase(piece.scales->name);
      if (piece.decoded_shape() != form.piece_shape)
        misshapen.push_back(
            fmt::format("{} is {} and not {}", piece.values->name, piece.decoded_shape(), form.piece_shape));
      if (std::string fault = coding_fault(piece, block); !fault.empty())
        mistyped.push_back(std::move(fault));
    }
  }
  Problems problems;
  add_names(problems, folder, "the configuration needs tensors that the weights lack", missing);
  add_names(problems, folder, "the weights hold tensors that the configuration has no use for",
            {unused.begin(), unused.end()});
  add_names(problems, folder, "the weights and the configuration disagree on shapes", misshapen);
  add_names(problems, folder, "weights must be F32, BF16 or F16, or FP8 or MXFP4 with their scales",
            mistyped);
  problems.refuse_if_any();
}

// Training changes nearly every value of a tensor, so a few stretches of each tell two models apart.
std::string weights_fingerprint(const TensorFiles& files) {
  constexpr size_t kStretches = 4;
  constexpr size_t kStretchBytes = 4096;
  Hasher hasher;
  for (const auto& [name, tensor] : files.tensors()) {
    hasher.update_field(name);
    for (size_t stretch = 0; stretch < kStretches; ++stretch) {
      hasher.update_field(tensor.bytes.substr(tensor.bytes.size() / kStretches * stretch, kStretchBytes));
    }
    files.release_pages();
  }
  return hasher.hex();
}

const StoredTensor* find_stored(const TensorFiles& files, const Architecture& architecture,
                                const TensorInfo& tensor) {
  const std::string name = tensor.file_name();
  const std::string_view prefix = family_of(architecture).base_prefix;
  auto found = files.tensors().find(name);
  if (found == files.tensors().end() && name.starts_with(prefix))
    found = files.tensors().find(name.substr(prefix.size()));
  // transformers may save a wrapper's text model under the names that it has there, with or without the
  // wrapper.
  if (found == files.tensors().end() && !architecture.vision) {
    const bool is_bare = architecture.wrapper.empty() && name.starts_with("model.");
    found = files.tensors().find(is_bare ? "model.language_" + name : name_in_loaded_model(name));
  }
  return found == files.tensors().end() ? nullptr : &found->second;
}

void check_model_weights(const fs::path& folder, const Architecture& architecture) {
  const TensorFiles files = TensorFiles::open_model(folder);
  std::set<std::string> names;
  for (const auto& [name, tensor] : files.tensors()) {
    if (!is_passed_over(name, architecture)) names.insert(name);
  }
  for (const StoredTensor* tensor : tower_tensors(files, architecture)) {
    if (tensor->dtype.starts_with("F8"))
      refuse("{}: {} is quantized, and an export could not hold it so; name the original model",
             folder.string(), tensor->name);
    names.erase(tensor->name);
  }
  if (architecture.tied_embeddings) {
    const Tables tables = tables_of(architecture);
    const StoredTensor* table = find_stored(files, architecture, tables.embedding);
    const StoredTensor* output = find_stored(files, architecture, tables.output);
    if (output != nullptr && table != nullptr && output->bytes != table->bytes) {
      refuse(
          "{}: tie_word_embeddings is true, but {} differs from the embedding; set tie_word_embeddings to "
          "false in config.json",
          folder.string(), output->name);
    }
    if (output != nullptr) names.erase(output->name);
  }
  check_tensors(
      folder, [&](const TensorInfo& tensor) { return find_stored(files, architecture, tensor); },
      list_tensors(describe_model(architecture, std::nullopt), Storage::kTrainable), std::move(names),
      fs::exists(folder / "config.json") ? read_json(folder / "config.json") : Json::object());
}

void fingerprint_starting_weights(Job& job) {
  if (!job.model.weights_dir.empty())
    job.model.weights_fingerprint = weights_fingerprint(TensorFiles::open_model(job.model.weights_dir));
  if (job.guide)
    job.guide->model.weights_fingerprint =
        weights_fingerprint(TensorFiles::open_model(job.guide->model.weights_dir));
  if (job.lora && !job.lora->initial_adapter.empty()) {
    job.lora->adapter_fingerprint =
        weights_fingerprint(TensorFiles({fs::path(job.lora->initial_adapter) / "adapter_model.safetensors"}));
  }
}

std::string weights_behind_link(const std::string& folder, const std::string& wanted_fingerprint) {
  const fs::path link = absolute_path(folder);
  if (!fs::is_symlink(link) || !fs::exists(link.parent_path() / kJobFile)) return folder;
  const fs::path target = fs::canonical(link);
  const auto is_wanted = [&](const fs::path& model) {
    return fs::exists(model / "config.json") &&
           weights_fingerprint(TensorFiles::open_model(model)) == wanted_fingerprint;
  };
  if (wanted_fingerprint.empty() || is_wanted(target)) return target;
  const bool is_merged = target.filename() == kMergedFolder;
  for (const auto& entry :
       fs::directory_iterator((is_merged ? target.parent_path() : target).parent_path())) {
    const fs::path model = is_merged ? entry.path() / kMergedFolder : entry.path();
    if (entry.path().filename().string().starts_with(kExportPrefix) && is_wanted(model)) return model;
  }
  return target;
}

bool has_tokenizer(const fs::path& folder) {
  std::error_code unreadable;
  return !folder.empty() && (fs::exists(folder / "tokenizer.json", unreadable) ||
                             fs::exists(folder / "tokenizer.model", unreadable));
}

fs::path folder_meant_by(const std::string& name, const fs::path& results_dir) {
  std::error_code absent;
  const bool may_be_run = name.find('/') == std::string::npos && !fs::exists(name, absent);
  return may_be_run ? (results_dir / name).lexically_normal() : fs::path(name);
}

void refuse_run_folder(const fs::path& folder, const char* wanted_file, const char* link,
                       std::string_view for_an_adapter) {
  std::error_code absent;
  if (fs::exists(folder / wanted_file, absent)) return;
  if (fs::exists(folder / "adapter_config.json", absent)) {
    refuse("it is an adapter. Name the merged model, which a run keeps in its `{}`{}", kModelLink,
           for_an_adapter);
  }
  if (!fs::exists(folder / kJobFile, absent)) return;
  refuse("it is a run's folder; name {}", (folder / link).string());
}

}  // namespace braise
