// Finds the files that defaults lists name, on disk or built in, and nests each in its package.
#include "hydra/defaults.h"

#include <set>

#include "base/strings.h"
#include "hydra/scalars.h"
#include "hydra/yaml.h"

namespace braise {
namespace {

constexpr size_t kMaxFiles = 64;
constexpr std::string_view kRecipeGroup = "recipes/";

std::string without_extension(const std::string& name) {
  if (name.ends_with(".yaml")) return name.substr(0, name.size() - 5);
  return name.ends_with(".yml") ? name.substr(0, name.size() - 4) : name;
}

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable) && !fs::is_directory(path, unreadable);
}

struct Source {
  Origin origin;
  std::optional<std::string_view> built_in;  // Its text.

  std::string identity() const {
    std::error_code not_on_disk;  // A pipe, for example.
    const fs::path canonical = built_in ? fs::path() : fs::canonical(origin.name, not_on_disk);
    return canonical.empty() ? format_as(origin) : canonical.string();
  }
};

// The NAME of a "# @package NAME". As in Hydra, no ordinary comment may come before it.
std::optional<std::string> package_header(const std::string& text) {
  for (std::string line : split(text, '\n')) {
    line.erase(0, line.find_first_not_of(' '));
    if (line.empty()) continue;
    std::vector<std::string> words = split(line.substr(1), ' ');
    std::erase(words, "");
    if (line[0] != '#' || words.empty() || words[0][0] != '@') break;
    if (words.size() == 2 && words[0] == "@package") return words[1];
  }
  return std::nullopt;
}

// Joins `package` to `parent`, following Hydra's keywords _here_ and _global_.
std::string package_path(const std::string& parent, const std::string& package) {
  std::string path = parent;
  for (const std::string& name : split(package, '.')) {
    if (name != "_here_") path = name == "_global_" ? "" : join_path(path, name);
  }
  return path;
}

// One line of a defaults list: "_self_", "path[@package]" or "[optional] [override] group[@package]: option".
struct Entry {
  std::string path;  // The file's, or the group's.
  std::optional<std::string> package;
  std::optional<Json> option;
  bool optional = false;
  bool overrides = false;
  Origin origin;

  void set_target(const std::string& target) {
    const size_t at = target.find('@');
    path = target.substr(0, at);
    if (at != std::string::npos) package = target.substr(at + 1);
  }
  std::string relative_path() const { return path.substr(path.starts_with('/') ? 1 : 0); }
};

Entry parse_entry(const ConfigValue& config) {
  const bool is_group = config.is_map() && config.children.size() == 1;
  std::vector<std::string> words = is_group ? split(config.children[0].key, ' ') : std::vector<std::string>();
  if (config.is_text()) words = {config.text()};
  if (words.empty()) refuse("{}: an entry of defaults is a name, or one `group: option`", config.origin);
  Entry entry{.origin = config.origin};
  entry.set_target(words.back());
  words.pop_back();
  entry.optional = std::erase(words, "optional") > 0;
  entry.overrides = std::erase(words, "override") > 0;
  if (!words.empty()) refuse("{}: only `optional` and `override` may stand before a group", config.origin);
  if (is_group) entry.option = config.children[0].to_json();
  return entry;
}

// Where a file stands: relative entries of its defaults list start from here.
struct Position {
  std::string group;
  std::string package;
  bool built_in = false;

  std::string path_of(const Entry& entry) const {
    return entry.path.starts_with('/') ? entry.relative_path() : join_path(group, entry.path, '/');
  }
  std::string package_of(const Entry& entry) const {
    return package_path(package, entry.package.value_or(replace_all(entry.relative_path(), "/", ".")));
  }
  // What an override calls the group.
  std::string key_of(const Entry& entry) const {
    std::string path = path_of(entry);
    const std::string final_package = package_of(entry);
    if (final_package == replace_all(path, "/", ".")) return path;
    return path + "@" + (final_package.empty() ? "_global_" : final_package);
  }
};

class Composer {
 public:
  Composer(const ConfigRoot& root, std::vector<Override>& overrides, Choices& choices)
      : root_(root), overrides_(overrides), choices_(choices) {}

  ConfigValue compose() {
    // A root that is asked for by folder must be in that folder.
    const std::optional<Source> source = locate(root_.name, false);
    if (!source || (source->built_in && !root_.folder.empty())) {
      refuse("there is no root configuration {}.yaml in {}; check --config-path and --config-name",
             without_extension(root_.name), root_.folder.empty() ? "Braise" : root_.folder.string());
    }
    load(*source, {}, true);
    std::ranges::reverse(pieces_);
    check_overrides_were_used();
    ConfigValue whole = ConfigValue::map(source->origin);
    for (ConfigValue& piece : pieces_) merge(whole, whole, std::move(piece), "");
    return whole;
  }

 private:
  // The paths on disk that stand for `path`, in the order of search.
  std::vector<fs::path> on_disk(const std::string& path) const {
    std::vector<fs::path> paths;
    if (recipe_folder_ && path.starts_with(kRecipeGroup)) {
      paths.push_back(*recipe_folder_ / path.substr(kRecipeGroup.size()));
    }
    if (!root_.folder.empty()) paths.push_back(root_.folder / path);
    for (const fs::path& folder : search_path_) paths.push_back(folder / path);
    return paths;
  }

  // Hydra takes a relative folder from the working one. Upstream's scripts work in the clone, just above the
  // root's folder, and ours may be anywhere. Python's packages, named by pkg://, hold nothing for us.
  void read_search_path(const ConfigValue& root_file) {
    constexpr std::string_view kScheme = "file://";
    const ConfigValue* list = root_file.find("hydra.searchpath");
    if (list == nullptr) return;
    for (const ConfigValue& entry : list->children) {
      if (!entry.is_text() || entry.text().starts_with("pkg://")) continue;
      const fs::path folder = entry.text().substr(entry.text().starts_with(kScheme) ? kScheme.size() : 0);
      search_path_.insert(search_path_.end(), {folder, root_.folder / ".." / folder});
    }
  }

  static std::optional<Source> file_at(const fs::path& path) {
    for (const char* extension : {"", ".yaml", ".yml"}) {
      if (is_file(path.string() + extension)) return Source{{Origin::Kind::kFile, path.string() + extension}};
    }
    return std::nullopt;
  }

  std::optional<Source> locate(const std::string& path, bool built_in_first) const {
    std::vector<Source> found;
    for (const fs::path& candidate : on_disk(path)) {
      if (const auto source = file_at(candidate)) found.push_back(*source);
    }
    for (const auto& [name, text] : root_.built_in) {
      if (name != without_extension(path)) continue;
      found.insert(built_in_first ? found.begin() : found.end(),
                   Source{{Origin::Kind::kBuiltIn, fmt::format("{}.yaml", name)}, text});
    }
    // A file may extend the catalog recipe whose name it shares.
    for (const Source& source : found) {
      if (!is_loading(source)) return source;
    }
    return found.empty() ? std::nullopt : std::optional(found.front());
  }

  bool is_loading(const Source& source) const { return std::ranges::count(loading_, source.identity()) > 0; }

  std::vector<std::string> options_of(const std::string& group) const {
    std::set<std::string> options;
    for (const auto& file : root_.built_in) {
      if (file.name.starts_with(group + "/") && !file.name.starts_with(group + "/parts/"))
        options.emplace(file.name.substr(group.size() + 1));
    }
    for (const fs::path& folder : on_disk(group + "/")) {
      for (const auto& file : folder_entries(folder.empty() ? "." : folder)) {
        if (file.path().extension() == ".yaml") options.insert(file.path().stem().string());
      }
    }
    return {options.begin(), options.end()};
  }

  [[noreturn]] void refuse_missing(const Origin& origin, const std::string& group,
                                   const std::string& name) const {
    const std::vector<std::string> options = options_of(group);
    std::string nearest = nearest_word(without_extension(name), options);
    for (const std::string& option : options) {
      if (nearest.empty() && option.ends_with("/" + name)) nearest = option;
    }
    const std::string hint = nearest.empty() ? "" : fmt::format("did you mean {}? ", nearest);
    if (group == "recipes") {
      refuse("{}: {} is neither a file nor a recipe of the catalog; {}`braise recipes` lists the catalog",
             origin, root_.printable(name), hint);
    }
    refuse("{}: there is no {}.yaml; {}{}", origin, join_path(group, without_extension(name), '/'), hint,
           options.empty() ? "check the name" : fmt::format("the options are: {}", fmt::join(options, ", ")));
  }

  // Like Hydra, this walks each list backwards, so that an `override` is known before the entry it changes.
  void load(const Source& source, Position position, bool package_is_explicit) {
    if (is_loading(source)) refuse("{}: the defaults lists form a cycle through this file", source.origin);
    if (++files_ > kMaxFiles) {
      refuse("{}: the defaults lists pass the limit of {} files", source.origin, kMaxFiles);
    }
    const std::string& file = source.origin.name;
    const std::string text =
        source.built_in ? std::string(*source.built_in) : decode_text(read_file(file, kMaxRecipeBytes), file);
    ConfigValue body = parse_yaml(text, file, source.origin.kind);
    if (!body.is_map()) refuse("{}: expected lines of `key: value`, as in a recipe", body.origin);
    if (!total_.add(measure(body))) {
      refuse("{}: together, the files pass the limit of {} values or {} bytes", body.origin, kMaxRecipeValues,
             kMaxRecipeBytes);
    }
    position.built_in = source.built_in.has_value();
    if (!package_is_explicit) {
      // What `braise config` printed can be run as it is.
      const bool is_whole =
          body.child("recipes") != nullptr || body.child(root_.in_place_of_recipes) != nullptr;
      if (position.package == "recipes" && is_whole) position.package = "";
      if (const auto header = package_header(text)) position.package = package_path("", *header);
    }
    if (loading_.empty()) read_search_path(body);
    std::vector<Entry> entries = take_defaults(body, position);
    if (loading_.empty()) append_groups(entries);
    loading_.push_back(source.identity());
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      if (entry->option) {
        load_group(*entry, position);
      } else if (entry->path == "_self_") {
        pieces_.push_back(wrap(body, position.package));
      } else {
        load_named_file(*entry, position);
      }
    }
    loading_.pop_back();
  }

  static ConfigValue wrap(ConfigValue body, const std::string& package) {
    if (split(package, '.').size() > kMaxRecipeDepth) {
      refuse("{}: the package passes the limit of {} levels", body.origin, kMaxRecipeDepth);
    }
    ConfigValue wrapped;
    put(wrapped, package, std::move(body));
    return wrapped;
  }

  // Removes the defaults list from `body`, notes its overrides, and returns the rest with one _self_.
  std::vector<Entry> take_defaults(ConfigValue& body, const Position& position) {
    std::vector<Entry> entries;
    if (const ConfigValue* list = body.child("defaults")) {
      if (!list->is_list()) refuse("{}: defaults must be a list, such as [fine-tuning/lora]", list->origin);
      std::ranges::transform(list->children, std::back_inserter(entries), parse_entry);
      body.take("defaults");
    }
    std::erase_if(entries, [](const Entry& entry) { return entry.relative_path().starts_with("hydra/"); });
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      if (!entry->overrides) continue;
      // In a recipe, `override /cluster` means the root's group, not one placed inside the recipe.
      const bool of_root = entry->path == "/cluster" && !entry->package;
      list_overrides_.emplace(of_root ? "cluster" : position.key_of(*entry), *entry);
    }
    std::erase_if(entries, [](const Entry& entry) { return entry.overrides; });
    const auto selves = std::ranges::count(entries, "_self_", &Entry::path);
    if (selves > 1) refuse("{}: defaults names _self_ twice; keep one", body.origin);
    if (selves == 0) entries.push_back({.path = "_self_"});
    return entries;
  }

  void load_named_file(const Entry& entry, const Position& parent) {
    std::string path = parent.path_of(entry);
    std::optional<Source> source = locate(path, parent.built_in);
    if (!source && parent.group.starts_with("recipes")) {
      path = std::string(kRecipeGroup) + entry.relative_path();
      source = locate(path, parent.built_in);
    }
    const bool absolute = !source && entry.path.starts_with('/');
    if (absolute) {
      source = file_at(entry.path);
      path = std::string(kRecipeGroup) + entry.path;  // Joined to a folder, an absolute path replaces it.
    }
    if (!source) refuse_missing(entry.origin, parent.group, entry.path);
    // Hydra would nest a file under the names of its folders. That is of no use for a whole recipe.
    const bool whole_recipe =
        absolute || entry.path.starts_with('.') || (source->built_in && path.starts_with(kRecipeGroup));
    const std::string folders = whole_recipe ? "" : fs::path(entry.relative_path()).parent_path().string();
    load(*source,
         {fs::path(path).parent_path().string(),
          package_path(parent.package, entry.package.value_or(replace_all(folders, "/", ".")))},
         entry.package.has_value());
  }

  // Applies the overrides of the lists and of the command line to a group's entry.
  void choose(Entry& entry, const std::string& key) {
    if (const auto found = list_overrides_.find(key); found != list_overrides_.end()) {
      entry.option = found->second.option;
      entry.origin = found->second.origin;
    }
    std::erase_if(overrides_, [&](const Override& change) {
      const bool names_group = change.key == key || std::string(kRecipeGroup) + change.key == key;
      if (!names_group || (change.value && change.value->is_object())) return false;

      const bool deletes = change.action == Override::Action::kDelete;
      if (deletes && change.value && change.value != entry.option) {
        refuse("{}: the group {} has another option", change.origin, key);
      }
      entry.option = deletes ? Json() : *change.value;
      entry.origin = change.origin;
      return true;
    });
  }

  void load_group(Entry entry, const Position& parent) {
    const std::string key = parent.key_of(entry);
    const std::string group = parent.path_of(entry);
    if (choices_.contains(key)) {
      refuse(
          "{0}: the group {1} is chosen twice; to replace this choice, write `override {1}: OPTION` in a "
          "list, or {1}=OPTION without a +",
          entry.origin, key);
    }
    choose(entry, key);
    choices_[key] = *entry.option;
    if (entry.option->is_null()) return;
    const Json options = entry.option->is_array() ? *entry.option : Json::array({*entry.option});
    for (auto option = options.rbegin(); option != options.rend(); ++option) {
      const std::string name = python_text(*option);
      if (name == kMandatory && group == "recipes") {
        refuse("name a recipe: a YAML file, or one that `braise recipes` lists");
      }
      if (name == kMandatory) refuse("{}: choose an option with {}=NAME", entry.origin, key);
      if (name.find("${") != std::string::npos) {
        refuse("{}: an option cannot be an interpolation; write its name", entry.origin);
      }
      const std::optional<Source> source =
          group == "recipes" ? locate_recipe(name) : locate(join_path(group, name, '/'), false);
      if (source) {
        load(*source, {group, parent.package_of(entry)}, entry.package.has_value());
      } else if (!entry.optional) {
        refuse_missing(entry.origin, group, name);
      }
    }
  }

  // A name with an extension is a file first; one without is a catalog name first.
  std::optional<Source> locate_recipe(const std::string& name) {
    std::optional<Source> file = file_at(name);
    std::optional<Source> listed = locate(std::string(kRecipeGroup) + name, false);
    if (!file || (listed && name == without_extension(name))) return listed;
    recipe_folder_ = fs::path(name).parent_path();
    return file;
  }

  // +group=option adds to the end of the root's list.
  void append_groups(std::vector<Entry>& entries) const {
    for (const Override& change : overrides_) {
      if (change.action != Override::Action::kAdd || !change.value->is_string()) continue;
      Entry entry{.option = Json(), .origin = change.origin};
      entry.set_target(change.key);
      if (!options_of(entry.path).empty()) entries.push_back(entry);
    }
  }

  void check_overrides_were_used() const {
    for (const auto& [key, entry] : list_overrides_) {
      if (choices_.contains(key)) continue;
      refuse("{}: no defaults list has the group {} to override", entry.origin, key);
    }
    for (const Override& change : overrides_) {
      if ((change.key == "recipes" || change.key == "cluster") && change.value && change.value->is_string()) {
        refuse("{}: the defaults list of {} has no group {}", change.origin, root_.name, change.key);
      }
    }
  }

  const ConfigRoot& root_;
  std::vector<Override>& overrides_;
  Choices& choices_;
  std::optional<fs::path> recipe_folder_;
  std::vector<fs::path> search_path_;
  std::map<std::string, Entry> list_overrides_;
  std::vector<std::string> loading_;
  std::vector<ConfigValue> pieces_;
  size_t files_ = 0;
  Extent total_;
};

}  // namespace

ConfigValue compose_files(const ConfigRoot& root, std::vector<Override>& overrides, Choices& choices) {
  return Composer(root, overrides, choices).compose();
}

}  // namespace braise
