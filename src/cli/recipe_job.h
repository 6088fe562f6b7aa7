#pragma once

#include <string>
#include <vector>

#include "base/files.h"
#include "recipe/recipe.h"

namespace braise {

// load_job() for a command: it downloads what the recipe names, and prints the warnings. Unless
// `with_weights`, only the model's configuration and tokenizer are fetched.
LoadedJob load_recipe_job(const std::vector<std::string>& words, bool with_weights);

// Where token shards are kept. All runs under one base_results_dir share it.
fs::path data_cache_dir(const LoadedJob& loaded);

}  // namespace braise
