// `braise export`: has the engine write a model or an adapter, converts it if asked, and puts it in place
// whole.
#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/terminal.h"
#include "cli/model_options.h"
#include "data/prepare.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/exports/exports.h"
#include "formats/exports/model_card.h"
#include "gguf/gguf_export.h"

namespace braise {
namespace {

std::vector<std::string> file_names(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

// A run's folder may pass to a new run, so a run is known by its identity as well. Exports get shared, so the
// path is there only as a hash.
std::string owner_of(const SavedModel& model) {
  return hash_hex(model.folder.string() + (model.is_from_training ? model.job.id : ""));
}

void check_output(const SavedModel& model, const fs::path& output) {
  if (!is_present(output)) return;
  if (!fs::is_directory(output)) refuse("{} is not a folder; pick another --output", display_path(output));
  if (is_within(fs::current_path(), output)) {
    refuse("the export would replace the working directory; name a folder inside it with --output");
  }
  if (fs::is_empty(output) || export_owner(output) == owner_of(model)) return;
  refuse("{} holds something other than an earlier export of {}; pick a new or empty folder with --output",
         display_path(output), display_path(model.folder));
}

std::vector<std::string> engine_options(const Invocation& invocation, const SavedModel& model, bool as_gguf) {
  std::vector<std::string> options;
  for (const char* name : {"--adapter", "--base"}) {
    if (invocation.has(name) && !model.job.lora) {
      refuse("{} is for LoRA, and {} has no adapter", name, display_path(model.folder));
    }
  }
  if (invocation.has("--adapter")) options.emplace_back("--adapter");
  const auto pass_on = [&](const std::string& name, const std::vector<std::string>& choices) {
    if (invocation.has(name)) options.insert(options.end(), {name, invocation.choice(name, choices)});
  };
  if (as_gguf && invocation.has("--adapter"))
    refuse("a GGUF export holds the whole model; leave out --adapter");
  if (!as_gguf) pass_on("--dtype", {"fp32", "bf16"});
  pass_on("--base", {"trained", "original"});
  if (invocation.has("--adapter") && invocation.has("--base")) {
    refuse("--base chooses what an adapter is merged into, and --adapter merges nothing");
  }
  if (invocation.has("--adapter") && invocation.has("--dtype")) {
    refuse("--dtype is for a whole model, and --adapter always writes fp32; leave one of them out");
  }
  return options;
}

// Gathers the tokenizer's files again unless the run's own copy is there.
void prepare_assets(Job& job, bool other_tokenizer, const fs::path& scratch) {
  if (!other_tokenizer && fs::exists(job.model.assets_dir)) return;
  job.model.assets_dir.clear();
  job.data.train.clear();
  job.data.validation.clear();
  job.data.synthetic = true;
  prepare_data(job, scratch, show_status);
}

// A checkpoint knows how it was trained. Any other weights keep the card that they have.
std::string card_of(const SavedModel& model, bool is_adapter) {
  constexpr size_t kLargestCard = size_t{16} << 20;
  if (const fs::path checkpoint = model.job.checkpoint.resume_from; !checkpoint.empty()) {
    const Manifest saved = read_manifest(checkpoint);
    const Job& job = saved.job;
    const Progress& progress = saved.progress;
    std::optional<Outcome> outcome = read_outcome(model.folder);
    if (!outcome || outcome->step != progress.step) outcome = outcome_so_far(job, progress, progress.step);
    return model_card(job, outcome, is_adapter);
  }
  const fs::path own =
      (model.job.lora && !is_adapter ? model.weights / kMergedFolder : model.weights) / kModelCard;
  return fs::is_regular_file(own) ? read_file(own, kLargestCard)
                                  : model_card(model.job, std::nullopt, is_adapter);
}

void have_engine_write(const Job& job, std::vector<std::string> options, const fs::path& folder) {
  options.insert(options.begin(), {"export", folder});
  show_status("Exporting");
  run_engine_on(job, {options});
}

// Weights that are not yet a plain model's pass through `work`, a folder that must not exist.
void convert_to_gguf(Job job, const std::vector<std::string>& options, const fs::path& work,
                     const fs::path& file, const std::string& name, const std::string& type) {
  const std::unique_ptr<TextModel> tokenizer = load_tokenizer(job);
  if (!tokenizer) refuse("a GGUF file holds a tokenizer, and this model has none; name one with --tokenizer");
  const std::vector<std::string> notes = check_fits_gguf(job.model.architecture, *tokenizer);
  const bool is_plain = !job.lora && job.checkpoint.resume_from.empty() && !job.model.stored_tables;
  if (!is_plain) have_engine_write(job, options, work);
  write_gguf(file, {is_plain ? fs::path(job.model.weights_dir) : work, job.model.architecture, *tokenizer,
                    name, type});
  fs::remove_all(work);
  for (const std::string& note : notes) print_warning(note);
}

int export_model(const Invocation& invocation) {
  const bool as_gguf = invocation.choice("--format", {"safetensors", "gguf"}) == "gguf";
  const std::string gguf_type = as_gguf ? invocation.choice("--dtype", kGgufTypes) : "";
  SavedModel model = model_of(invocation);
  const std::string name = model.is_from_training
                               ? model.job.name
                               : fs::path(absolute_path(model.job.model.source)).filename().string();
  const std::string given =
      invocation.text("--output", name + (as_gguf ? "-" + gguf_type + "-gguf" : "-export"));
  if (given.empty()) refuse("--output needs a path");
  const fs::path output = fs::weakly_canonical(fs::absolute(given));
  const std::vector<std::string> options = engine_options(invocation, model, as_gguf);
  const bool is_one_file = as_gguf && output.extension() == ".gguf";
  const auto check_is_free = [&] {
    if (!is_one_file) return check_output(model, output);
    if (is_present(output))
      refuse("{} is there already; remove it, or pick another --output", display_path(output));
  };
  check_is_free();
  const std::string card = card_of(model, invocation.has("--adapter"));
  const ScratchFolder scratch;
  prepare_assets(model.job, invocation.has("--tokenizer"), scratch.path());

  // The engine works inside our staging folder, so that even a killed one leaves nothing behind.
  Changes folders;
  folders.create_folder((output.has_filename() ? output : output.parent_path()).parent_path());
  AtomicDirectory folder(output);
  const fs::path written = folder.staging() / "engine-output";
  const fs::path gguf = folder.staging() / (is_one_file ? output.filename().string()
                                                        : fmt::format("{}.{}.gguf", name, gguf_type));
  if (as_gguf) {
    convert_to_gguf(model.job, options, written, gguf, name, gguf_type);
  } else {
    have_engine_write(model.job, options, written);
    for (const std::string& file : file_names(written)) fs::rename(written / file, folder.staging() / file);
    fs::remove(written);
  }
  if (!is_one_file) {
    write_file(folder.staging() / kModelCard,
               as_gguf
                   ? with_replacements(card, {{"\nlibrary_name: transformers\n", "\nlibrary_name: gguf\n"}})
                   : card);
  }
  const std::vector<std::string> files = file_names(folder.staging());
  check_is_free();  // Exporting a large model takes a while.
  if (is_one_file) {
    fs::rename(gguf, output);
  } else {
    write_export_record(folder.staging(), owner_of(model));
    if (const auto kept = replace_export(output, owner_of(model), folder))
      print_message(fmt::format("Files that you had edited are now in {}", display_path(*kept)));
  }

  const char* kind = invocation.has("--adapter") ? "adapter" : "model";
  invocation.print(
      {{"path", output.string()}, {"kind", kind}, {"files", files}, {"weights", model.weights.string()}},
      fmt::format("Wrote the {} to {}\n", kind,
                  display_path(as_gguf && !is_one_file ? output / gguf.filename() : output)));
  return 0;
}

}  // namespace

Command export_command() {
  return {
      "export", "RUN_OR_MODEL",
      fmt::format("Write a Hugging Face model, a PEFT adapter or a GGUF file\n{}", kModelHelp),
      with_model_options(
          {{"--output", "FOLDER", "Where to write it (default: NAME-export). For GGUF, also a FILE.gguf"},
           {"--format", "KIND", "safetensors (default), or gguf for llama.cpp and Ollama"},
           {"--adapter", "", "Write the LoRA adapter alone, instead of the merged model"},
           {"--dtype", "KIND", "fp32 or bf16. For GGUF also f16 (default) or q8_0"},
           {"--base", "WHICH", "Merge QLoRA into the `original` (default) or `trained` (dequantized) base"}},
          false),
      export_model};
}

}  // namespace braise
