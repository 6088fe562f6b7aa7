// Parses overrides, and applies them with Hydra's rules for +, ++ and ~.
#include "hydra/overrides.h"

#include "base/strings.h"
#include "hydra/scalars.h"
#include "hydra/value_parser.h"

namespace braise {
namespace {

using Action = Override::Action;

Json parse_value(std::string_view text, std::vector<Json>& respelled) {
  if (text.find_first_not_of(" \t") == std::string_view::npos) return "";
  ValueParser parser(text);
  Json value = parser.element();
  if (parser.peek() == ',') {
    refuse(
        "a comma makes a sweep, and Braise starts one run; write a list as [a,b], and text as \"key='a,b'\"");
  }
  if (!parser.at_end()) parser.refuse_next();
  respelled = parser.respelled();
  return value;
}

std::string full_path(const ConfigValue& root, const std::string& key, const KnownKeys& keys) {
  const std::string first = key.substr(0, key.find('.'));
  const ConfigValue* recipe = root.child("recipes");
  // Upstream has a training_config in both places, and the outer one is only a text.
  const bool may_be_outside = root.child(first) != nullptr && (key == first || !root.child(first)->is_text());
  const bool in_recipe = recipe != nullptr && !may_be_outside &&
                         (recipe->child(first) != nullptr || keys.knows("recipes." + first));
  return in_recipe ? "recipes." + key : key;
}

// Null if the value is absent or cannot be resolved yet.
Json resolved_value(const ConfigValue& root, const std::string& path, const Choices& choices) {
  const ConfigValue* config = root.find(path);
  if (config == nullptr || config->is_mandatory()) return nullptr;
  if (json_text(config->to_json()).find("${") == std::string::npos) return config->to_json();
  ConfigValue copy = root;
  Problems later_overrides_may_mend;
  resolve(copy, choices, [](const auto&...) { return false; }, later_overrides_may_mend);
  return copy.find(path)->to_json();
}

void collect_paths(const ConfigValue& config, const std::string& path, std::vector<std::string>& paths) {
  if (!config.is_map()) return;
  for (const ConfigValue& child : config.children) {
    paths.push_back(join_path(path, child.key));
    collect_paths(child, join_path(path, child.key), paths);
  }
}

[[noreturn]] void refuse_unknown(const ConfigValue& root, const std::string& path, const Override& change,
                                 const KnownKeys& keys) {
  std::vector<std::string> present;
  collect_paths(root, "", present);
  refuse("{}: {}", change.origin, keys.describe_unknown(path, present));
}

// Without a "+", each key that `value` would create must be a known one.
void check_keys_exist(const ConfigValue& root, const std::string& path, const Json& value,
                      const Override& change, const KnownKeys& keys) {
  const ConfigValue* existing = root.find(path);
  if (existing == nullptr && !keys.knows(path)) refuse_unknown(root, path, change, keys);
  if (!value.is_object() || !(existing == nullptr ? keys.is_block(path) : existing->is_map())) return;
  for (const auto& entry : value.items()) {
    check_keys_exist(root, join_path(path, entry.key()), entry.value(), change, keys);
  }
}

void remove(ConfigValue& root, const std::string& path, const Override& change, const Choices& choices,
            const KnownKeys& keys) {
  if (root.find(path) == nullptr) {
    if (!keys.knows(path)) refuse_unknown(root, path, change, keys);
    refuse("{}: {} is not set, so it cannot be deleted", change.origin, short_path(path));
  }
  if (change.value && !change.value->is_null() &&
      nlohmann::json(*change.value) != nlohmann::json(resolved_value(root, path, choices))) {
    refuse("{}: {} has another value; ~{} deletes it whatever it is", change.origin, short_path(path),
           change.key);
  }
  root.take(path);
}

void mark_scalars(ConfigValue& config, const Override& change) {
  config.respelled =
      config.scalar.is_number_integer() && std::ranges::count(change.respelled, config.scalar) > 0;
  config.resolved = change.literal && config.is_scalar();
  for (ConfigValue& child : config.children) mark_scalars(child, change);
}

void update(ConfigValue& root, const std::string& path, const Override& change) {
  ConfigValue* config = &root;
  std::string reached;
  for (const std::string& name : split(path, '.')) {
    if (config->is_scalar()) config->assign(ConfigValue::map(change.origin));
    ConfigValue* child = config->child(name);
    if (child == nullptr && config->is_list()) {
      refuse("{}: {} is a list of {}, and has no item {}; give the whole list as [a,b]", change.origin,
             short_path(reached), config->children.size(), name);
    }
    config = child != nullptr ? child : &config->set(name, {});
    reached = join_path(reached, name);
  }
  ConfigValue value = ConfigValue::from_json(*change.value, change.origin);
  mark_scalars(value, change);
  if (value.is_scalar()) {
    config->assign(std::move(value));
  } else {
    merge(root, *config, std::move(value), path);
  }
}

Override parse_target(const std::string& target, bool has_value, const std::string& shown) {
  Override change{.origin = {Origin::Kind::kOverride, shown}};
  if (target.starts_with('~')) change.action = Action::kDelete;
  if (target.starts_with('+')) change.action = target.starts_with("++") ? Action::kAddOrSet : Action::kAdd;
  change.key = target.substr(change.action == Action::kSet ? 0 : change.action == Action::kAddOrSet ? 2 : 1);
  const std::vector<std::string> names = split(change.key, '.');
  const bool is_key = !names.empty() && has_only(change.key, "_-$./@") && std::ranges::count(names, "") == 0;
  if (!is_key || (!has_value && change.action != Action::kDelete)) {
    refuse("{}: expected key=value, +key=value, ++key=value or ~key, with no space around the =",
           change.origin);
  }
  if (names.size() > kMaxRecipeDepth) {
    refuse("{}: the nesting passes the limit of {} levels", change.origin, kMaxRecipeDepth);
  }
  return change;
}

}  // namespace

Override parse_override(const std::string& word, const std::string& shown) {
  if (find_invalid_utf8(word) != std::string::npos) refuse("override {}: the text is not UTF-8", shown);
  const size_t equals = std::min(word.find('='), word.size());
  Override change = parse_target(word.substr(0, equals), equals < word.size(), shown);
  if (equals == word.size()) return change;
  const std::string refusal =
      refusal_of([&] { change.value = parse_value(word.substr(equals + 1), change.respelled); });
  if (!refusal.empty()) refuse("{}: {}", change.origin, refusal);
  return change;
}

Override make_override(const std::string& target, const Json& value, const std::string& shown) {
  Override change = parse_target(target, true, shown);
  if (find_invalid_utf8(python_text(value)) != std::string::npos)
    refuse("{}: the text is not UTF-8", change.origin);
  if (measure(ConfigValue::from_json(value, {})).depth >= kMaxRecipeDepth)
    refuse("{}: the nesting passes the limit of {} levels", change.origin, kMaxRecipeDepth);
  change.value = value;
  return change;
}

void apply_override(ConfigValue& root, const Override& change, const Choices& choices,
                    const KnownKeys& keys) {
  if (change.key.find_first_of("/@") != std::string::npos) {
    refuse("{}: no defaults list has the group {}", change.origin, change.key);
  }
  const std::string path = full_path(root, change.key, keys);
  if (change.action == Action::kDelete) return remove(root, path, change, choices, keys);
  // A wrong index gets its own message from update().
  const ConfigValue* parent = root.find(path.substr(0, path.rfind('.')));
  const bool wrong_index = parent != nullptr && parent->is_list() && root.find(path) == nullptr;
  if (change.action == Action::kSet && !wrong_index)
    check_keys_exist(root, path, *change.value, change, keys);
  // To Hydra a key without "recipes." is a new one, and some of upstream's scripts add +run.name so.
  if (change.action == Action::kAdd && !change.value->is_structured() && change.key != "run.name" &&
      !resolved_value(root, path, choices).is_null()) {
    refuse("{}: {} is already set ({}); drop the + to replace it", change.origin, short_path(path),
           root.find(path)->origin);
  }
  // The recipe may have this setting under another name.
  std::vector<std::string> targets = keys.synonyms(path);
  std::erase_if(targets, [&](const std::string& other) {
    return root.find(other) == nullptr || root.find(other)->is_null();
  });
  if (targets.empty() || root.find(path) != nullptr) targets = {path};
  for (const std::string& target : targets) update(root, target, change);
}

}  // namespace braise
