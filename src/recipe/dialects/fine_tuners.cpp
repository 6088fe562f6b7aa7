// The keys outside `training_config`, MLflow's, and the rules that llmft and verl share.
#include "recipe/dialects/fine_tuners.h"

#include <cmath>

#include "base/numbers.h"
#include "formats/aws/opt_ml.h"
#include "plan/hardware/instances.h"
#include "recipe/keys/domains.h"
#include "recipe/settings.h"

namespace braise {
namespace {

// clang-format off
constexpr DialectKey kFineTunerKeys[] = {
  another_name("run.hf_access_token", "model.hf_access_token"),
  another_name("training_config.mlflow.tracking_uri", "exp_manager.mlflow_logger_kwargs.tracking_uri"),
  another_name("training_config.mlflow.run_id", "exp_manager.mlflow_logger_kwargs.run_id"),
};

constexpr UnusedKeys kFineTunerUnused[] = {
  {"display_name version", kAnyValue, "Describes the recipe"},
  {"instance_types", kAnyValue, "On these, Braise uses the GPUs that a node has, and offloads the optimizer if it must"},
};
// clang-format on

}  // namespace

void add_fine_tuner_keys(Dialect& dialect) {
  dialect.add("", kFineTunerKeys);
  dialect.add_unused(kFineTunerUnused);
}

bool is_on_listed_instance(const ConfigValue& root) {
  const ConfigValue* listed = root.find("recipes.instance_types");
  const std::optional<Instance> used = find_instance(root.text_at("instance_type"));
  return listed != nullptr && used && std::ranges::any_of(listed->children, [&](const ConfigValue& entry) {
           const std::optional<Instance> named = find_instance(python_text(entry.scalar));
           return named && named->name == used->name;
         });
}

void rewrite_fine_tuner_keys(ConfigValue& root, const std::string& cluster_type,
                             std::vector<std::string>& notes) {
  const std::string devices = "recipes.trainer.devices";
  if (is_on_listed_instance(root) && !is_override(root.find(devices))) {
    const Instance instance = find_instance(root.text_at("instance_type")).value();
    if (instance.accelerators > 0 && parse_number<int64_t>(root.text_at(devices)) > instance.accelerators) {
      notes.push_back(
          fmt::format("{} has {} GPUs, so the job uses those in place of the file's {}; it trains the same",
                      instance.name, instance.accelerators, root.text_at(devices)));
      put(root, devices, {.scalar = instance.accelerators, .origin = root.find(devices)->origin});
    }
  }
  // Older launcher scripts name AWS's trainer by its place in the image.
  if (root.text_at("git.entry_script") == "/app/src/train_hp.py" &&
      root.text_at("git.repo_url_or_path").empty())
    root.take("git.entry_script");
  const std::string folder_key(dialect_of(root).run_folder_key);
  // Upstream's scripts tell its launcher the dialect in this key too.
  if (root.text_at("recipes.model.model_type") == dialect_of(root).model_type)
    root.take("recipes.model.model_type");
  const ConfigValue* folder = root.find("recipes." + folder_key);
  const std::string run_folder = join_path("recipes", kRunDirKey);
  if (cluster_type == "sm_jobs" || is_unset(folder) || !is_unset(root.find(run_folder)) ||
      root.text_at("recipes." + folder_key).starts_with(opt_ml::kModel))
    return;
  put(root, run_folder, {.scalar = "${recipes." + folder_key + "}", .origin = folder->origin});
  root.take("recipes.run.results_dir");
}

void translate_fine_tuner_keys(Settings& settings, const std::string& ratio_key) {
  if (!settings.has(kModelKey) && !settings.has("model.hidden_size"))
    settings.reject(kModelKey, "is not set; name the model to tune");
  if (settings.has("exp_manager.mlflow_logger_kwargs.tracking_uri"))
    settings.translate("training_config.mlflow.tracking_uri", "exp_manager.create_mlflow_logger", true);
  // Rounded, so that 0.9 leaves 0.1.
  constexpr double kDigits = 1e12;
  settings.fall_back("model.data.held_out_share",
                     std::round((1 - settings.number(ratio_key)) * kDigits) / kDigits, ratio_key);
  settings.fall_back("model.data.drop_last", !settings.has("model.data.weights"));
  settings.fall_back("model.data.packing", false);
}

void translate_lora_exclusions(Settings& settings, const std::string& exclude_key,
                               const std::string& parameters_key) {
  std::vector<std::string> excluded = settings.texts(exclude_key);
  const std::vector<std::string> parameters = settings.texts(parameters_key);
  const auto is_named = [&](const char* stack) {
    return std::ranges::count_if(parameters, [&](const std::string& name) { return name.ends_with(stack); });
  };
  int64_t known = 0;
  for (const char* stack : {"experts.gate_up_proj", "experts.down_proj"}) {
    known += is_named(stack);
    if (is_named(stack) == 0) excluded.emplace_back(stack);
  }
  if (known != std::ssize(parameters) || known > 2)
    settings.reject(parameters_key, "may have only mlp.experts.gate_up_proj and mlp.experts.down_proj");
  settings.translate(exclude_key, "model.peft.exclude_modules", excluded.empty() ? Json() : Json(excluded));
}

}  // namespace braise
