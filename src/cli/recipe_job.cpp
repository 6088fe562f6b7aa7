#include "cli/recipe_job.h"

#include "base/terminal.h"
#include "data/hub.h"

namespace braise {

LoadedJob load_recipe_job(const std::vector<std::string>& words, bool with_weights) {
  ModelSource source;
  source.model_folder = [=](const std::string& name, const std::string& token, bool job_needs_weights) {
    const auto files = with_weights && job_needs_weights ? ModelFiles::kAll : ModelFiles::kConfigAndTokenizer;
    return find_model(name, files, token, show_status).string();
  };
  source.tokenizer_folder = [](const std::string& name, const std::string& token) {
    return find_model(name, ModelFiles::kTokenizer, token, show_status).string();
  };
  LoadedJob loaded = load_job(words, source);
  clear_status();
  for (const std::string& warning : loaded.warnings) print_warning(warning);
  return loaded;
}

fs::path data_cache_dir(const LoadedJob& loaded) {
  return fs::path(loaded.results_dir) / ".cache";
}

}  // namespace braise
