// Takes a recipe through its stages: compose, rewrite, resolve, translate, read.
#include "recipe/recipe.h"

#include "base/strings.h"
#include "base/terminal.h"
#include "hydra/defaults.h"
#include "hydra/interpolation.h"
#include "recipe/buckets.h"
#include "recipe/catalog.h"
#include "recipe/dialects/dialect.h"
#include "recipe/keys/keys.h"
#include "recipe/native_form.h"
#include "recipe/rewrites/rewrites.h"
#include "recipe/to_job/to_job.h"
#include "recipe/to_workload/node_type.h"
#include "recipe/to_workload/to_workload.h"

namespace braise {
namespace {

bool is_for_neuron(const ConfigValue& tree) {
  const std::optional<Instance> instance = find_instance(tree.text_at("instance_type"));
  return expected_cluster_type(tree, "local") != "local" && instance && instance->chip == Chip::kTrainium;
}

// The stages from a command's words to a resolved configuration. Mistakes pile up in `problems` for as long
// as the next stage still makes sense.
class Composition {
 public:
  Problems problems;
  Secrets secrets;

  void compose(const RecipeArguments& arguments, bool needs_recipe = true) {
    read_arguments(arguments, needs_recipe);
    if (!attempt([&] { tree_ = compose_files(root_, overrides_, choices_); })) problems.refuse_if_any();
    collect_secrets();
    for (const Override& change : overrides_) {
      // Hydra's own settings: where it logs, and the like.
      if (change.key.starts_with("hydra.") || change.key.starts_with("hydra/")) continue;
      attempt([&] { apply_override(tree_, change, choices_, keys_of(dialect_of(tree_))); });
    }
    tree_.take("hydra");
  }

  bool is_script() const { return tree_.child(kScriptBlock) != nullptr; }

  void fill_from_site_and_variables(std::vector<std::string>& notes) {
    apply_site_defaults(tree_, cluster_type());
    apply_launcher_variables(tree_, notes);
    collect_secrets();
  }

  // `config` leaves this out, to print the files' own keys.
  void prepare_for_launch(std::vector<std::string>& notes) {
    adopt_other_spellings(tree_, chosen_cluster_);
    fill_from_site_and_variables(notes);
    refuse_closed_recipe(tree_);
    if (const auto rewrite = dialect_of(tree_).rewrite) rewrite(tree_, cluster_type(), notes);
    if (cluster_type() == "sm_jobs") apply_sagemaker_defaults(tree_);
  }

  // A copy with its interpolations resolved.
  ConfigValue resolved(Problems& found) {
    ConfigValue tree = tree_;
    mark_secrets(tree);
    const auto note_variable = [&](const std::string& name, const std::string& value) {
      if (is_secret_variable(name)) secrets.add(value);
      return is_secret_variable(name);
    };
    const std::string refusal = refusal_of([&] { resolve(tree, choices_, note_variable, found); });
    secrets.collect(tree);  // Before a refusal, so that it is masked too.
    if (!refusal.empty()) refuse("{}", refusal);
    return tree;
  }

  // The Neuron trainer takes upstream's files as they are.
  void settle_precedence(std::vector<std::string>& notes) {
    Problems found_again_later;
    const ConfigValue so_far = resolved(found_again_later);
    if (!is_script() && !is_for_neuron(so_far)) apply_precedence(tree_, so_far, notes);
  }

  // The run's name and folders are filled in first, so that interpolations see their defaults. Upstream's
  // "${recipes.exp_manager.exp_dir}/checkpoints/" would otherwise become "None/checkpoints/".
  void fill_defaults(const ConfigValue& plain) {
    const auto fill = [&](const std::string& path, const ConfigValue& value) {
      if (is_unset(plain.find(path))) put(tree_, path, value);
    };
    fill("base_results_dir", {.scalar = default_value(*native_keys().find("base_results_dir"))});
    if (is_script()) return;
    if (const std::string_view instance = dialect_of(plain).instance_type; !instance.empty())
      fill("recipes.run.instance_type", {.scalar = instance});
    fill("recipes.run.name",
         {.scalar = recipe_stem(), .origin = {.name = "the recipe's file name"}, .resolved = true});
    fill("recipes.exp_manager.exp_dir", {.scalar = "${base_results_dir}/${oc.select:recipes.run.name}"});
  }

 private:
  // False if `step` is refused, which then joins the problems.
  bool attempt(const std::function<void()>& step) {
    const std::string refusal = refusal_of(step);
    if (!refusal.empty()) problems.add("{}", refusal);
    return refusal.empty();
  }

  std::string cluster_type() const {
    const auto group = choices_.find("cluster");
    return expected_cluster_type(tree_, group == choices_.end() ? "local" : python_text(group->second));
  }

  void read_arguments(const RecipeArguments& arguments, bool needs_recipe) {
    for (size_t index = 0; index < arguments.words.size(); ++index) {
      const std::string& word = arguments.words[index];
      attempt([&] {
        if (word.starts_with('-')) {
          read_option(arguments.words, index);
        } else if (std::ranges::count(overrides_, "recipes", &Override::key) == 0 && names_recipe(word)) {
          overrides_.push_back(
              {.key = "recipes", .value = word, .origin = {Origin::Kind::kArgument, "RECIPE"}});
        } else {
          overrides_.push_back(parse_override(word, printable_argument(word)));
        }
      });
    }
    overrides_.insert(overrides_.begin(), arguments.values.begin(), arguments.values.end());
    bool recipe_named = false;
    bool names_script = false;
    for (const Override& change : overrides_) {
      if (change.key == "recipes" && std::exchange(recipe_named, true))
        problems.add("{}: a recipe is already named; give one", change.origin);
      if (change.key == "cluster" && change.value && change.value->is_string())
        chosen_cluster_ = *change.value;
      names_script |= change.key.starts_with(kScriptBlock);
    }
    // Overrides alone can describe a custom script.
    if ((names_script || !needs_recipe) && !recipe_named && root_.folder.empty())
      overrides_.push_back(
          {.action = Override::Action::kDelete, .key = "recipes", .origin = {.name = kScriptBlock}});
  }

  static bool names_recipe(const std::string& word) {
    std::error_code absent;
    const bool like_override = word.find('=') != std::string::npos || word.starts_with('~');
    return !like_override || fs::is_regular_file(word, absent);
  }

  void read_option(const std::vector<std::string>& arguments, size_t& index) {
    const std::string& word = arguments[index];
    const std::string name = word.substr(0, word.find('='));
    if (name == "--multirun" || name == "-m") refuse("{} starts a sweep, and Braise starts one run", name);
    const bool is_path = name == "--config-path" || name == "-cp";
    if (!is_path && name != "--config-name" && name != "-cn") {
      refuse("{} is not an option; an override is key=value, without dashes", name);
    }
    if (name == word && index + 1 == arguments.size()) refuse("{} needs a value", name);
    const std::string value = name == word ? arguments[++index] : word.substr(name.size() + 1);
    if (is_path) {
      root_.folder = value;
    } else {
      root_.name = value;
    }
  }

  // So that a message about an override is masked too, before anything is resolved.
  void collect_secrets() {
    ConfigValue marked = tree_;
    mark_secrets(marked);
    secrets.collect(marked);
  }

  std::string recipe_stem() const {
    const auto choice = choices_.find("recipes");
    const fs::path name = choice == choices_.end() ? root_.name : python_text(choice->second);
    return (name.extension() == ".yaml" || name.extension() == ".yml" ? name.stem() : name.filename())
        .string();
  }

  ConfigRoot root_{
      .built_in = built_in_files(), .in_place_of_recipes = kScriptBlock, .printable = printable_argument};
  std::vector<Override> overrides_;
  Choices choices_;
  std::string chosen_cluster_;
  ConfigValue tree_;
};

// Masks the secrets in any refusal or warning that comes of `work`.
void with_secrets_masked(std::vector<std::string>& warnings, const std::function<void(Composition&)>& work) {
  Composition composition;
  const std::string refusal = refusal_of([&] {
    work(composition);
    composition.problems.refuse_if_any();
  });
  if (!refusal.empty()) refuse("{}", composition.secrets.mask(refusal));
  for (std::string& warning : warnings) warning = composition.secrets.mask(warning);
}

const char* key_of_model(const Settings& settings, const std::string& name) {
  for (const char* key : {kModelKey, kTeacherKey, kReferenceKey}) {
    if (settings.has(key) && !settings.is_wrong(key) && expand_home(settings.text(key)) == name) return key;
  }
  return kModelKey;
}

// Wraps `source` to record the folder that each Hub name was downloaded to. A model that cannot be had here
// is left unchecked if the nodes may have it, and so is one in S3 if `spares_buckets`.
ModelSource watch_source(const ModelSource& source, bool spares_buckets, Settings& settings,
                         Workload& workload) {
  const auto fetch = [&, spares_buckets](const char* key, const std::string& name,
                                         const std::function<std::string()>& find) {
    std::error_code unreadable;
    const bool is_spared = spares_buckets && is_copy_of_s3(name);
    const bool is_folder = !is_spared && fs::exists(name, unreadable);
    try {
      if (is_spared) fail("a dry run does not read {}", s3_address_of_copy(name));
      std::string folder = find();
      if (!is_folder && !settings.paths_may_be_elsewhere()) workload.model_folders[name] = folder;
      return folder;
    } catch (const std::runtime_error& error) {
      if (is_folder || !settings.paths_may_be_elsewhere()) throw;
      settings.leave_unchecked(key, error.what());
      refuse("{}", error.what());  // Settings ignores it, since the key is unchecked.
    }
  };
  return {[&, fetch](const std::string& name, const std::string& token, bool with_weights) {
            return fetch(key_of_model(settings, name), name, [&] {
              return source.model_folder(name, token, with_weights && !settings.paths_may_be_elsewhere());
            });
          },
          [&, fetch](const std::string& name, const std::string& token) {
            return fetch(kTokenizerKey, name, [&] { return source.tokenizer_folder(name, token); });
          },
          [&, fetch](const std::string& name, const std::string& token) {
            return fetch(kTemplateKey, name, [&] { return source.template_folder(name, token); });
          },
          [&, fetch](const std::string& name, const std::string& token) {
            return fetch("model.data.train_dir", name, [&] { return source.data_folder(name, token); });
          }};
}

// Expands ~/ in the job's paths, since a node's home folder may differ from ours.
void expand_home_folders(Json& value, const std::vector<NamedPath>& paths) {
  if (value.is_structured()) {
    for (Json& inner : value) expand_home_folders(inner, paths);
  } else if (value.is_string() && value.get<std::string>().starts_with("~/")) {
    const std::string expanded = absolute_path(value);
    if (std::ranges::any_of(paths, [&](const NamedPath& named) { return expanded.starts_with(named.path); }))
      value = expanded;
  }
}

// Composed, rewritten and resolved.
ConfigValue final_tree(Composition& composition, const RecipeArguments& arguments, Purpose purpose,
                       LoadedRecipe& loaded) {
  composition.compose(arguments);
  composition.prepare_for_launch(loaded.warnings);
  Problems found_again_below;
  const ConfigValue plain = composition.resolved(found_again_below);
  if (composition.is_script()) {
    if (purpose == Purpose::kWorkHere || purpose == Purpose::kPlan)
      refuse("this is a custom script, which only `run` and `config` take");
    if (plain.child("recipes") != nullptr) refuse("both a recipe and training_cfg are given; keep one");
  } else if (plain.child("recipes") == nullptr) {
    composition.problems.add("name a recipe: a YAML file, or one that `braise recipes` lists");
    composition.problems.refuse_if_any();
  }
  composition.fill_defaults(plain);
  composition.settle_precedence(loaded.warnings);
  ConfigValue tree = composition.resolved(composition.problems);
  loaded.configuration = composition.secrets.masked_json(found_again_below.empty() ? plain : tree);
  return tree;
}

void load_tree(Composition& composition, const ConfigValue& tree, const ModelSource& source, Purpose purpose,
               NeuronReader read_neuron, LoadedRecipe& loaded) {
  ConfigValue local = tree;
  // The Neuron trainer talks to S3 itself.
  const BucketSpec buckets =
      is_for_neuron(tree) ? BucketSpec() : replace_s3_addresses(local, composition.problems);
  Settings settings(local, composition.problems, loaded.warnings, purpose);
  Workload& workload = loaded.workload;
  read_cluster(settings, composition.secrets, loaded);
  const std::string& type = workload.cluster.type;
  translate_dialect(settings);
  if (type == "local" && (purpose == Purpose::kLaunch || purpose == Purpose::kDryRun))
    use_local_devices(settings);
  loaded.asks_for_dry_run = settings.flag("dry_run");
  if (purpose == Purpose::kPlan) allow_absent_inputs(settings);
  loaded.is_whole = !settings.paths_may_be_elsewhere();
  if (composition.is_script()) {
    read_script(settings, composition.secrets, loaded);
  } else if (runs_on_trainium(settings)) {
    if (read_neuron == nullptr)
      refuse(
          "on Trainium the Neuron trainer reads the data; use cluster=local to see what Braise makes of it");
    read_neuron(settings, composition.secrets, loaded);
  } else {
    read_paths(settings, workload);
    const bool is_offline = purpose == Purpose::kDryRun && type != "local";
    if (is_offline && is_copy_of_s3(settings.text(kAdapterKey))) {
      settings.leave_unchecked(kAdapterKey,
                               "a dry run does not read " + s3_address_of_copy(settings.text(kAdapterKey)));
      settings.replace(kAdapterKey, nullptr);
    }
    const ModelSource fetching = also_fetching_adapter(source, settings);
    to_job(settings, watch_source(fetching, is_offline, settings, workload), buckets, loaded);
    list_checked_inputs(settings, workload);
    describe_job(settings, loaded);
    if (purpose == Purpose::kPlan) describe_plan(settings, loaded);
    workload.configuration = composition.secrets.masked_json(tree);
    if (purpose == Purpose::kPlan || type != "local")
      offload_if_needed(
          settings, purpose == Purpose::kPlan ? loaded.meant_instance : workload.cluster.instance, loaded);
    for (const NamedPath& named : workload.paths) {
      if (type == "local" || composition.secrets.mask(named.path) == named.path) continue;
      settings.reject(named.key,
                      "holds the text of a secret, which the launch files would have to leave out");
    }
    if (nodes_share_our_files(type)) expand_home_folders(workload.configuration, workload.paths);
  }
  for (const std::string& note : settings.unchecked())
    loaded.unchecked.push_back(composition.secrets.mask(note));
}

}  // namespace

Json compose_configuration(const RecipeArguments& arguments, std::vector<std::string>& warnings) {
  Json configuration;
  std::vector<std::string> notes;
  with_secrets_masked(warnings, [&](Composition& composition) {
    composition.compose(arguments);
    if (!composition.is_script()) composition.fill_from_site_and_variables(notes);
    const ConfigValue tree = composition.resolved(composition.problems);
    configuration = composition.secrets.masked_json(tree);
    if (composition.is_script() || tree.child("recipes") == nullptr) return;
    Problems found;
    ConfigValue respelled = tree;
    adopt_other_spellings(respelled, "");
    const Settings settings(respelled, found, warnings);
    warnings = found.messages();
    warnings.insert(warnings.end(), notes.begin(), notes.end());
  });
  return configuration;
}

LoadedRecipe load_recipe(const RecipeArguments& arguments, const ModelSource& source, Purpose purpose,
                         NeuronReader read_neuron) {
  LoadedRecipe loaded;
  with_secrets_masked(loaded.warnings, [&](Composition& composition) {
    ConfigValue tree = final_tree(composition, arguments, purpose, loaded);
    if (purpose == Purpose::kLaunch && lower_case(tree.text_at("dry_run")) == "true")
      purpose = Purpose::kDryRun;
    const bool on_cluster = expected_cluster_type(tree, "local") != "local";
    settle_node_type(tree);
    if (on_cluster || (purpose == Purpose::kPlan && is_written_for_instances(tree))) settle_devices(tree);
    if (on_cluster) {
      ConfigValue with_placeholders = tree;
      loaded.workload.needs = stand_in_for_unfetched_addresses(with_placeholders, is_for_neuron(tree));
      if (purpose == Purpose::kDryRun) tree = std::move(with_placeholders);
    }
    load_tree(composition, tree, source, purpose, read_neuron, loaded);
  });
  return loaded;
}

NativeRecipe native_recipe(const RecipeArguments& arguments, const ModelSource& source) {
  LoadedRecipe loaded;
  Json keys;
  with_secrets_masked(loaded.warnings, [&](Composition& composition) {
    const ConfigValue tree = final_tree(composition, arguments, Purpose::kPlan, loaded);
    load_tree(composition, tree, source, Purpose::kPlan, nullptr, loaded);
    composition.problems.refuse_if_any();
    keys = composition.secrets.masked_json(
        ConfigValue::from_json(shortest_native_form(tree, source, loaded.warnings), {}));
  });
  loaded.warnings.insert(loaded.warnings.end(), loaded.unchecked.begin(), loaded.unchecked.end());
  return {keys, loaded.warnings};
}

Workload load_cluster(const RecipeArguments& arguments) {
  LoadedRecipe loaded;
  with_secrets_masked(loaded.warnings, [&](Composition& composition) {
    composition.compose(arguments, /*needs_recipe=*/false);
    composition.prepare_for_launch(loaded.warnings);
    ConfigValue tree = composition.resolved(composition.problems);
    settle_node_type(tree);
    Settings settings(tree, composition.problems, loaded.warnings);
    read_cluster(settings, composition.secrets, loaded);
  });
  return loaded.workload;
}

LoadedRecipe load_frozen_recipe(const Json& configuration, const ModelSource& source) {
  LoadedRecipe loaded{.configuration = configuration};
  ConfigValue tree = ConfigValue::from_json(configuration, {Origin::Kind::kFile, "the submission"});
  Problems problems;
  const BucketSpec buckets = replace_s3_addresses(tree, problems);
  Settings settings(tree, problems, loaded.warnings);
  translate_dialect(settings);
  loaded.results_dir = absolute_path(settings.text("base_results_dir"));
  to_job(settings, also_fetching_adapter(source, settings), buckets, loaded);
  problems.refuse_if_any();
  return loaded;
}

void in_recipe_words(const LoadedRecipe& loaded, const std::function<void()>& work) {
  const auto respell = [&](const std::string& message) { return respell_keys(message, loaded.spellings); };
  const RewordedWarnings reworded(respell);
  try {
    work();
  } catch (const InputError& error) {
    refuse("{}", respell(error.what()));
  }
}

}  // namespace braise
