#include "recipe/recipe.h"

#include "recipe/defaults.h"
#include "recipe/interpolation.h"
#include "recipe/keys.h"
#include "recipe/not_yet.h"
#include "recipe/overrides.h"
#include "recipe/to_job.h"

namespace braise {
namespace {

// The stages from a command's words to a resolved configuration. Mistakes pile up in `problems` for as long
// as the next stage still makes sense.
class Composition {
 public:
  Problems problems;
  Secrets secrets;

  void compose(const std::vector<std::string>& arguments) {
    read_arguments(arguments);
    try {
      tree_ = compose_files(root_, overrides_, choices_);
    } catch (const InputError& error) {
      problems.add("{}", error.what());
      problems.refuse_if_any();
    }
    collect_secrets();
    for (const Override& change : overrides_) {
      // Hydra's own settings: where it logs, and the like.
      if (change.key.starts_with("hydra.") || change.key.starts_with("hydra/")) continue;
      try {
        apply_override(tree_, change, choices_);
      } catch (const InputError& error) {
        problems.add("{}", error.what());
      }
    }
    tree_.erase("hydra");
  }

  // As Hydra would give it.
  Node resolved(Problems& found) {
    Node tree = tree_;
    resolve(tree, choices_, secrets, found);
    return tree;
  }

  // The run's name and folders are filled in first, so that interpolations see their defaults. Upstream's
  // "${recipes.exp_manager.exp_dir}/checkpoints/" would otherwise become "None/checkpoints/".
  Node resolved_with_defaults(const Node& plain) {
    const auto fill = [&](const std::string& path, const Node& value) {
      const Node* written = plain.find(path);
      const bool unset =
          written == nullptr || written->is_null() || (written->is_text() && written->text().empty());
      if (!unset) return;
      Node* node = &tree_;
      for (const std::string& name : split(path, '.')) {
        if (node->is_null()) node->assign(Node::map(value.origin));
        if (!node->is_map()) return;
        node = node->child(name) != nullptr ? node->child(name) : &node->set(name, {});
      }
      node->assign(value);
    };
    const std::string origin = "the default";
    fill("base_results_dir", {.scalar = default_value(*find_key("base_results_dir")), .origin = origin});
    fill("recipes.run.name", {.scalar = recipe_stem(), .origin = "the recipe's file name", .resolved = true});
    fill("recipes.exp_manager.exp_dir",
         {.scalar = "${base_results_dir}/${oc.select:recipes.run.name}", .origin = origin});
    return resolved(problems);
  }

 private:
  void read_arguments(const std::vector<std::string>& arguments) {
    bool recipe_named = false;
    for (size_t index = 0; index < arguments.size(); ++index) {
      const std::string& word = arguments[index];
      try {
        if (word.starts_with('-')) {
          read_option(arguments, index);
        } else if (!recipe_named && names_recipe(word)) {
          overrides_.push_back({.key = "recipes", .value = word, .origin = "RECIPE"});
          recipe_named = true;
        } else {
          overrides_.push_back(parse_override(word));
          if (overrides_.back().key == "recipes" && std::exchange(recipe_named, true)) {
            problems.add("{}: a recipe is already named; give one", overrides_.back().origin);
          }
        }
      } catch (const InputError& error) {
        problems.add("{}", error.what());
      }
    }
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
    Node marked = tree_;
    mark_secrets(marked);
    secrets.collect(marked);
  }

  std::string recipe_stem() const {
    const auto choice = choices_.find("recipes");
    const fs::path name = choice == choices_.end() ? root_.name : python_text(choice->second);
    return (name.extension() == ".yaml" || name.extension() == ".yml" ? name.stem() : name.filename())
        .string();
  }

  ConfigRoot root_;
  std::vector<Override> overrides_;
  Choices choices_;
  Node tree_;
};

// Whatever `work` says, in a refusal or a warning, is masked.
void with_secrets_masked(std::vector<std::string>& warnings, const std::function<void(Composition&)>& work) {
  Composition composition;
  try {
    work(composition);
    composition.problems.refuse_if_any();
  } catch (const InputError& error) {
    refuse("{}", composition.secrets.mask(error.what()));
  }
  for (std::string& warning : warnings) warning = composition.secrets.mask(warning);
}

}  // namespace

Json compose_configuration(const std::vector<std::string>& arguments, std::vector<std::string>* warnings) {
  Json configuration;
  std::vector<std::string> mistakes;
  with_secrets_masked(mistakes, [&](Composition& composition) {
    composition.compose(arguments);
    const Node tree = composition.resolved(composition.problems);
    configuration = composition.secrets.masked_json(tree);
    if (!foreign_dialect(tree).empty()) return;
    Problems found;
    const Settings settings(tree, found, mistakes);
    mistakes = found.messages();
  });
  if (warnings != nullptr) *warnings = std::move(mistakes);
  return configuration;
}

LoadedJob load_job(const std::vector<std::string>& arguments, const ModelSource& source) {
  LoadedJob loaded;
  with_secrets_masked(loaded.warnings, [&](Composition& composition) {
    composition.compose(arguments);
    Problems found_again_below;
    const Node plain = composition.resolved(found_again_below);
    if (const std::string reason = foreign_dialect(plain); !reason.empty()) {
      composition.problems.add("{}", reason);
      return;
    }
    const Node tree = composition.resolved_with_defaults(plain);
    loaded.configuration = composition.secrets.masked_json(found_again_below.empty() ? plain : tree);
    Settings settings(tree, composition.problems, loaded.warnings);
    loaded.environment = read_environment(settings);
    loaded.results_dir = absolute_path(settings.text("base_results_dir"));
    loaded.job = to_job(settings, source);
  });
  return loaded;
}

}  // namespace braise
