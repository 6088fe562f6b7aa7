// Finds fields by name, and reads their values.
#include "data/examples/fields.h"

#include "base/strings.h"
#include "data/readers/names.h"

namespace braise {

Json parse_inner_json(const Field& field) {
  const auto& text = field.value->get_ref<const std::string&>();
  try {
    return parse_record(text);
  } catch (const BadRecord& error) {
    if (const size_t at = text.find_first_not_of("[{ \n"); at != std::string::npos && text[at] == '\'') {
      reject(
          "field `{}` holds Python's repr of a value, not JSON, as `to_csv` writes it. Save the data as JSON "
          "Lines or Parquet, or pass the column through json.dumps",
          field.name);
    }
    reject("field `{}` holds text that is {}", field.name, error.what());
  }
}

Members members_of(const Field& field) {
  if (!field.value->is_object()) field.reject_kind("an object");
  return {*field.value, field.name + "."};
}

void Field::reject_kind(std::string_view wanted) const {
  std::string found = "text";
  if (value->is_null()) found = "null (missing)";
  if (value->is_number() || value->is_boolean()) found = json_text(*value);
  if (value->is_array()) found = "a list";
  if (value->is_object()) found = "an object";
  if (value->is_binary()) found = "of a type that Braise does not read";
  const bool needs_wording = std::string_view(wanted) == "text" && !value->is_null();
  reject("field `{}` must be {}, but is {}{}", name, wanted, found,
         needs_wording ? "; write it out as the model should read it" : "");
}

std::string Field::take_text() const {
  if (!value->is_string()) reject_kind("text");
  auto& text = value->get_ref<std::string&>();
  if (find_invalid_utf8(text) != std::string::npos) {
    throw BadFile(fmt::format(
        "field `{}` is not UTF-8; save the file again as UTF-8, which Excel calls \"CSV UTF-8\"", name));
  }
  return std::move(text);
}

Json& Field::list() const {
  if (value->is_string()) {
    const auto& text = value->get_ref<const std::string&>();
    if (!is_blank(text) && text[text.find_first_not_of(kWhitespace)] == '[') *value = parse_inner_json(*this);
  }
  if (!value->is_array()) reject_kind("a list");
  return *value;
}

Field Field::item(size_t index) const {
  return {fmt::format("{}[{}]", name, index), &(*value)[index]};
}

Members::Members(Json& object, std::string prefix) : prefix_(std::move(prefix)) {
  for (auto& [name, value] : object.get_ref<Json::object_t&>())
    members_.push_back({&name, plain_name(name), &value});
}

std::optional<size_t> Members::index_of(std::initializer_list<std::string_view> names) const {
  std::optional<size_t> null_member;
  for (const std::string_view name : names) {
    std::optional<size_t> found;
    for (size_t index = 0; index < members_.size(); ++index) {
      if (members_[index].plain != name) continue;
      if (members_[index].value->is_null()) {
        if (!null_member) null_member = index;
      } else if (found) {
        reject("fields `{}` and `{}` have the same name; rename or remove one", field(*found).name,
               field(index).name);
      } else {
        found = index;
      }
    }
    if (found) return found;
  }
  return null_member;
}

Field Members::field(size_t index) const {
  return {prefix_ + *members_[index].name, members_[index].value};
}

std::optional<Field> Members::find(std::initializer_list<std::string_view> names) const {
  const std::optional<size_t> index = index_of(names);
  return index ? std::optional(field(*index)) : std::nullopt;
}

std::optional<Field> Members::take(std::initializer_list<std::string_view> names) {
  if (!index_of(names)) return std::nullopt;
  const Field found = require(names);
  return found.value->is_null() ? std::nullopt : std::optional(found);
}

Field Members::require(std::initializer_list<std::string_view> names) {
  const std::optional<size_t> index = index_of(names);
  if (!index) reject("field `{}{}` is missing", prefix_, *names.begin());
  members_[*index].used = true;
  return field(*index);
}

bool Members::is_unused(std::string_view name) const {
  return std::ranges::any_of(members_,
                             [&](const Member& member) { return !member.used && member.plain == name; });
}

std::vector<std::string> Members::names(bool used) const {
  std::vector<std::string> chosen;
  for (const Member& member : members_) {
    if (member.used == used) chosen.push_back(*member.name);
  }
  return chosen;
}

std::vector<std::pair<std::string, Field>> Members::leftovers() const {
  std::vector<std::pair<std::string, Field>> left;
  for (size_t index = 0; index < members_.size(); ++index) {
    if (!members_[index].used && !members_[index].value->is_null())
      left.emplace_back(members_[index].plain, field(index));
  }
  return left;
}

void Members::forget(const std::vector<std::string>& names) {
  for (const std::string& name : names)
    std::erase_if(members_,
                  [plain = plain_name(name)](const Member& member) { return member.plain == plain; });
}

}  // namespace braise
