// Compares a folder's tensors with the model's description, and fingerprints them.
#include "formats/model_folder.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "arch/adapters.h"
#include "arch/family.h"
#include "base/hash.h"
#include "formats/run_names.h"

namespace braise {
namespace {

constexpr size_t kNamesShown = 4;
// Older checkpoints stored the rotary frequencies and causal masks, which follow from the configuration.
constexpr std::string_view kBuffers[] = {"rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias",
                                         ".attention.bias", ".attention.masked_bias"};

void add_names(Problems& problems, const fs::path& folder, std::string_view what,
               std::vector<std::string> names) {
  if (names.empty()) return;
  const size_t count = names.size();
  names.resize(std::min(count, kNamesShown));
  problems.add("{}: {}: {}{}", folder.string(), what, fmt::join(names, ", "),
               count > kNamesShown ? fmt::format(" and {} more", count - kNamesShown) : "");
}

}  // namespace

void check_tensors(const fs::path& folder, const std::function<const StoredTensor*(const TensorInfo&)>& find,
                   const std::vector<TensorInfo>& expected, std::set<std::string> unused) {
  std::vector<std::string> missing;
  std::vector<std::string> misshapen;
  std::vector<std::string> mistyped;
  for (const std::vector<TensorInfo>& parts : group_by_file_name(expected)) {
    const TensorInfo& tensor = parts.front();
    const StoredTensor* stored = find(tensor);
    if (stored == nullptr) {
      missing.push_back(tensor.file_name());
      continue;
    }
    unused.erase(stored->name);
    if (stored->shape != tensor.file_shape()) {
      misshapen.push_back(
          fmt::format("{} is {} and not {}", stored->name, stored->shape, tensor.file_shape()));
    }
    if (stored->dtype != "F32" && stored->dtype != "BF16" && stored->dtype != "F16") {
      mistyped.push_back(fmt::format("{} is {}", stored->name, stored->dtype));
    }
  }
  Problems problems;
  add_names(problems, folder, "the configuration needs tensors that the weights lack", missing);
  add_names(problems, folder, "the weights hold tensors that the configuration has no use for",
            {unused.begin(), unused.end()});
  add_names(problems, folder, "the weights and the configuration disagree on shapes", misshapen);
  add_names(problems, folder, "weights must be F32, BF16 or F16", mistyped);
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
  return found == files.tensors().end() ? nullptr : &found->second;
}

void check_model_weights(const fs::path& folder, const Architecture& architecture) {
  const TensorFiles files = TensorFiles::open_model(folder);
  std::set<std::string> names;
  for (const auto& [name, tensor] : files.tensors()) {
    const auto ends_name = [&](std::string_view buffer) { return name.ends_with(buffer); };
    if (std::ranges::none_of(kBuffers, ends_name)) names.insert(name);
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
      list_tensors(describe_model(architecture, std::nullopt), Storage::kTrainable), std::move(names));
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

void refuse_run_folder(const fs::path& folder, const char* wanted_file, const char* link) {
  std::error_code absent;
  if (fs::exists(folder / wanted_file, absent) || !fs::exists(folder / kJobFile, absent)) return;
  refuse("it is a run's folder; name {}", (folder / link).string());
}

}  // namespace braise
