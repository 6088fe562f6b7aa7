// Takes every native value that translation leaves, and then drops each one without which the job is the
// same.
#include "recipe/native_form.h"

#include <fmt/ranges.h>

#include "recipe/buckets.h"
#include "recipe/settings.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

using NativeValues = std::vector<std::pair<std::string, Json>>;

NativeValues translated_values(const ConfigValue& tree, std::vector<std::string>& warnings) {
  Problems problems;
  std::vector<std::string> said_already;
  Settings settings(tree, problems, said_already, Purpose::kPlan);
  translate_dialect(settings);
  settings.unshadow_native_keys();
  NativeValues values;
  for (const std::string& path : native_keys().paths()) {
    const std::string key = short_path(path);
    if (key == path || key == "run.model_type" || native_keys().find(path)->effect == Effect::kNone ||
        !settings.has(key))
      continue;
    if (key == "model.hf_access_token") {
      warnings.push_back(settings.in_own_words(key) + " is a secret, so it is left out");
    } else if (key != kRunDirKey ||
               settings.text(key) !=
                   fmt::format("{}/{}", settings.text("base_results_dir"), settings.text("run.name"))) {
      values.emplace_back(key, settings.value(key));
    }
  }
  // An empty one counts too.
  if (const ConfigValue* separator = settings.find("model.data.pair_separator");
      separator != nullptr && separator->is_text() && separator->text().empty())
    values.emplace_back("model.data.pair_separator", "");
  return values;
}

Json as_recipe(const NativeValues& values) {
  Json recipe = Json::object();
  for (const auto& [key, value] : values) recipe[pointer_to(key)] = value;
  return recipe;
}

// The same configuration with `values` as its recipe.
ConfigValue with_recipe(ConfigValue tree, const NativeValues& values) {
  const std::string results = tree.text_at("base_results_dir");
  tree.set("recipes", ConfigValue::from_json(as_recipe(values), {}));
  if (is_unset(tree.find(join_path("recipes", kRunDirKey))))
    put(tree, join_path("recipes", kRunDirKey), {.scalar = results + "/" + tree.text_at("recipes.run.name")});
  return tree;
}

// All that decides a new run. Null if the recipe has a mistake.
Json outcome_of(ConfigValue tree, const ModelSource& source) {
  LoadedRecipe loaded;
  Problems problems;
  const BucketSpec buckets = replace_s3_addresses(tree, problems);
  Settings settings(tree, problems, loaded.warnings, Purpose::kPlan);
  translate_dialect(settings);
  // The keys that bear on data must count, although it is yet to be named.
  if (is_unset(settings.find("model.data.data_prefix")))
    settings.fall_back("model.data.train_dir", Json::array({"."}));
  to_job(settings, source, buckets, loaded);
  if (!problems.empty()) return nullptr;
  const OpenChoices& open = loaded.choices;
  Json outcome = job_to_json(loaded.job);
  const bool fixes_warmup = loaded.job.schedule.warmup_steps == 0 && loaded.job.schedule.warmup_ratio == 0;
  outcome["choices"] = {open.fits_rows, open.picks_packing, open.fits_batch,
                        open.fits_warmup && !fixes_warmup, open.fits_epochs};
  outcome["launch"] = {wants_weights(settings), settings.value("run.time_limit"),
                       settings.value("run.dependency"), settings.value("run.instance_type")};
  // Such a batch may be the wanted one here, and another on other hardware.
  outcome["by_rank"] = !settings.has("model.global_batch_size") && counts_batch_by_rank(settings);
  return outcome;
}

// The model is asked for once for each key, and need be found only once.
ModelSource remembering(const ModelSource& source) {
  ModelSource same = source;
  same.model_folder = [source, folders = std::make_shared<std::map<std::string, std::string>>()](
                          const std::string& name, const std::string& token, bool /*with_weights*/) {
    try {
      if (!folders->contains(name)) (*folders)[name] = source.model_folder(name, token, false);
    } catch (const std::runtime_error& error) {
      refuse("{}", error.what());
    }
    return folders->at(name);
  };
  same.data_folder = [](const std::string& name, const std::string& /*token*/) { return name; };
  return same;
}

Json shortest_recipe(const ConfigValue& tree, const ModelSource& source, std::vector<std::string>& warnings) {
  NativeValues values = translated_values(tree, warnings);
  const ModelSource models = remembering(source);
  Json wanted = outcome_of(tree, models);
  if (wanted.is_null()) {
    warnings.emplace_back("the model cannot be read here, so keys that make no difference stay");
    return as_recipe(values);
  }
  const Json found = outcome_of(with_recipe(tree, values), models);
  if (!found.is_null()) wanted["by_rank"] = found["by_rank"];
  if (found != wanted) {
    std::set<std::string> fields;
    for (const Json& change : Json::diff(found, wanted)) fields.insert(change["path"].get<std::string>());
    refuse("no native recipe trains the same, since it cannot say what this one does of the job's {}",
           fmt::join(fields, ", "));
  }
  // From the end, so that of two names for one setting the first stays. A key may be needed only beside
  // another.
  for (size_t before = 0; std::exchange(before, values.size()) != values.size();) {
    for (size_t index = values.size(); index-- > 0;) {
      NativeValues fewer = values;
      fewer.erase(fewer.begin() + static_cast<int64_t>(index));
      if (outcome_of(with_recipe(tree, fewer), models) == wanted) values = std::move(fewer);
    }
  }
  return as_recipe(values);
}

}  // namespace

Json shortest_native_form(const ConfigValue& tree, const ModelSource& source,
                          std::vector<std::string>& warnings) {
  Json recipe = shortest_recipe(tree, source, warnings);
  // Such a file's count gives way to the hardware, and a native file's would not.
  if (dialect_of(tree).devices_give_way && value_at(recipe, "trainer.devices") > 1 &&
      !is_override(tree.find("recipes.trainer.devices")))
    recipe["trainer"]["devices"] = "auto";
  return recipe;
}

}  // namespace braise
