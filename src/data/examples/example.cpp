// Recognizes a record's shape by its column names, and reads those columns.
#include "data/examples/example.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/strings.h"
#include "data/examples/image_fields.h"
#include "data/examples/leftovers.h"
#include "data/examples/turns.h"
#include "data/readers/names.h"
#include "formats/tokens/token_shards.h"

namespace braise {
namespace {

using Shape = Example::Shape;

// The first that fits is used, so a rendered `text` beside the columns that it was made from is passed over.
const std::vector<ColumnSet> kUsualColumnSets = {
    {Shape::kTokenized, "input_ids"},
    {Shape::kPair, "chosen", "rejected", false, true},
    {Shape::kPair, "preferred_output", "non_preferred_output", false, true},
    {Shape::kPair, "pst_completion", "neg_completion", false, true},
    {Shape::kChat, "messages"},
    {Shape::kChat, "conversations"},
    {Shape::kChat, "conversation"},
    {Shape::kPair, "prompt", "completion"},
    {Shape::kPair, "instruction", "output", true},
    {Shape::kPair, "instruction", "response", true},
    {Shape::kPair, "input", "output"},
    {Shape::kPair, "prompt", "response"},
    {Shape::kPair, "question", "answer", true},
    {Shape::kPair, "question", "response", true},
    {Shape::kText, "text"},
    {Shape::kChat, "texts"},
};

std::optional<ColumnSet> chosen_column_set(const ColumnNames& columns) {
  if (columns.size() == columns.count("images")) return std::nullopt;
  const auto name = [&](const std::string& role) {
    return columns.contains(role) ? plain_name(columns.at(role)) : role;
  };
  if (columns.contains("text")) return ColumnSet{Shape::kText, name("text")};
  if (columns.contains("messages")) return ColumnSet{Shape::kChat, name("messages")};
  if (columns.contains("chosen") || columns.contains("rejected"))
    return ColumnSet{Shape::kPair, name("chosen"), name("rejected"), false, true};
  return ColumnSet{Shape::kPair, name("prompt"), name("completion")};
}

// A table that mixes shapes has every column in every row, so a set whose columns are all null is the last
// choice.
std::optional<ColumnSet> find_column_set(const Members& members, const ColumnNames& columns) {
  std::optional<ColumnSet> all_null;
  const auto fits = [&](const ColumnSet& set) {
    const std::optional<Field> first = members.find({set.first});
    const std::optional<Field> second = !first || set.second.empty() ? first : members.find({set.second});
    if (!second) return false;
    if (!all_null) all_null = set;
    return !first->value->is_null() || !second->value->is_null();
  };
  if (std::optional<ColumnSet> chosen = chosen_column_set(columns)) return fits(*chosen) ? chosen : all_null;
  const auto found = std::ranges::find_if(kUsualColumnSets, fits);
  return found != kUsualColumnSets.end() ? *found : all_null;
}

std::string quoted(std::vector<std::string> names) {
  constexpr size_t kShown = 24;
  const size_t count = names.size();
  names.resize(std::min(count, kShown));
  for (std::string& name : names) {
    const std::string printable = fmt::format("{:?}", name.substr(0, 60));
    name = "`" + printable.substr(1, printable.size() - 2) + "`";
  }
  return fmt::format("{}{}", fmt::join(names, ", "), count > kShown ? ", ..." : "");
}

const Json& aligned_list(const Field& field, size_t length) {
  if (field.list().size() != length) {
    reject("field `{}` has {} values, but `input_ids` has {}", field.name, field.value->size(), length);
  }
  return *field.value;
}

// All true if there is no such field.
std::vector<bool> read_mask(const std::optional<Field>& field, size_t length) {
  std::vector<bool> mask(length, true);
  if (!field) return mask;
  const Json& values = aligned_list(*field, length);
  for (size_t at = 0; at < length; ++at) {
    const double flag = values[at].is_boolean()  ? values[at].get<bool>()
                        : values[at].is_number() ? values[at].get<double>()
                                                 : -1;
    if (flag != 0 && flag != 1) field->item(at).reject_kind("0 or 1");
    mask[at] = flag == 1;
  }
  return mask;
}

int32_t read_id(const Field& field, size_t at, bool is_label, int64_t vocabulary_size) {
  const Json& value = (*field.value)[at];
  if (!value.is_number()) field.item(at).reject_kind("a whole number");
  const auto id = value.get<double>();  // pandas may have turned 7 into 7.0.
  if (id != std::trunc(id)) field.item(at).reject_kind("a whole number");
  if ((id < 0 || id >= static_cast<double>(vocabulary_size)) && !(is_label && id == kNoTarget)) {
    reject(
        "field `{}`: the id {} is outside the model's vocabulary of {} (ids 0 to {}{}); were these rows made "
        "with another tokenizer?",
        field.item(at).name, json_text(value), vocabulary_size, vocabulary_size - 1,
        is_label ? ", or -100 for no loss" : "");
  }
  return static_cast<int32_t>(id);
}

void read_tokenized(Members& members, int64_t vocabulary_size, Example& example) {
  const Field ids = members.require({"input_ids"});
  const size_t length = ids.list().size();
  const std::optional<Field> labels = members.take({"labels"});
  if (labels) aligned_list(*labels, length);
  const std::vector<bool> real = read_mask(members.take({"attention_mask"}), length);
  // TRL marks what is learned with these.
  const std::vector<bool> in_completion = read_mask(members.take({"completion_mask"}), length);
  const std::vector<bool> in_reply = read_mask(members.take({"assistant_masks"}), length);
  const std::vector<bool> in_loss = read_mask(members.take({"loss_mask"}), length);
  for (size_t at = 0; at < length; ++at) {
    if (!real[at]) continue;
    example.ids.push_back(read_id(ids, at, false, vocabulary_size));
    const int32_t label = labels ? read_id(*labels, at, true, vocabulary_size) : example.ids.back();
    example.labels.push_back(in_completion[at] && in_reply[at] && in_loss[at] ? label : kNoTarget);
  }
}

std::string describe_reading(const Example& example, const Members& members) {
  constexpr auto kNames = std::to_array({"text", "pairs", "chats", "tokenized rows"});
  std::string reading =
      fmt::format("{} from {}", kNames[static_cast<size_t>(example.shape)], quoted(members.names(true)));
  std::vector<std::string> unused = members.names(false);
  for (const std::string& name : example.unused_in_messages) unused.push_back("messages[]." + name);
  if (!unused.empty()) reading += " (not used: " + quoted(unused) + ")";
  return reading;
}

Members members_of_record(Json& fields, const ExampleRules& rules) {
  if (!fields.is_object()) {
    reject("a record must be an object such as {{\"text\": \"...\"}}, but this is a JSON {}",
           fields.type_name());
  }
  Members members(fields, "");
  members.forget(rules.ignored_fields);
  return members;
}

}  // namespace

Example read_example(Json& fields, const ExampleRules& rules) {
  Members members = members_of_record(fields, rules);
  const std::optional<ColumnSet> set = find_column_set(members, rules.columns);
  if (!set) throw BadFile(explain_unknown_columns(members.names(false), rules.columns));

  Example example{.shape = set->shape, .messages = Json::array(), .rules = &rules};
  if (set->shape == Shape::kText) {
    example.text = members.require({set->first}).take_text();
  } else if (set->shape == Shape::kTokenized) {
    read_tokenized(members, rules.vocabulary_size, example);
  } else {
    read_turns(members, *set, example);
  }
  if (rules.takes_images) take_image_column(members, rules.columns, example);
  check_leftovers(members, example, set->is_preference ? set->second : "");
  example.reading = describe_reading(example, members);
  return example;
}

// The record's other fields are judged beside the chosen answer alone, since they often repeat that one.
std::array<Example, 2> read_preference_pair(Json& fields, const ExampleRules& rules) {
  Json copy = fields;
  Members members = members_of_record(copy, rules);
  std::optional<ColumnSet> set = find_column_set(members, rules.columns);
  if (!set || !set->is_preference) {
    throw BadFile(fmt::format(
        "a preference objective needs a `chosen` and a `rejected` answer, and the fields are {}. "
        "If they have other names, set model.data.columns.chosen and model.data.columns.rejected. "
        "To learn from one answer, use fine-tuning/sft",
        quoted(members.names(false))));
  }
  Example chosen = read_example(fields, rules);
  Example rejected{.shape = set->shape, .messages = Json::array(), .rules = &rules};
  std::swap(set->first, set->second);
  read_turns(members, *set, rejected);
  return {std::move(chosen), std::move(rejected)};
}

bool has_known_shape(const std::vector<std::string>& names, const ColumnNames& columns) {
  Json fields = Json::object();
  for (const std::string& name : names) {
    if (may_use_column(name, columns)) fields[name] = nullptr;
  }
  return find_column_set(Members(fields, ""), columns).has_value();
}

bool may_use_column(const std::string& name, const ColumnNames& columns) {
  const std::string plain = plain_name(name);
  if (plain.empty()) return false;
  const auto uses = [&](const ColumnSet& set) { return set.first == plain || set.second == plain; };
  const std::optional<ColumnSet> chosen = chosen_column_set(columns);
  if (chosen && chosen->is_preference) return true;  // Its prompt may have any of several names.
  return (chosen ? uses(*chosen) : std::ranges::any_of(kUsualColumnSets, uses)) ||
         is_among(plain, {"context", "system", "system_prompt", "tools", "labels", "attention_mask",
                          "completion_mask", "assistant_masks"});
}

std::string explain_unknown_columns(const std::vector<std::string>& names, const ColumnNames& columns) {
  const std::string found = names.empty() ? "none" : quoted(names);
  const auto has = [&](const std::string& wanted) {
    return std::ranges::any_of(names, [&](const std::string& name) { return plain_name(name) == wanted; });
  };
  if (const std::optional<ColumnSet> chosen = chosen_column_set(columns)) {
    return fmt::format("field `{}`, which model.data.columns asks for, is missing; the fields are {}",
                       has(chosen->first) ? chosen->second : chosen->first, found);
  }
  std::string half;
  for (const ColumnSet& set : kUsualColumnSets) {
    if (set.shape != Shape::kPair || !half.empty() || has(set.first) == has(set.second)) continue;
    half = fmt::format("field `{}` is missing, or ", has(set.first) ? set.second : set.first);
  }
  return fmt::format(
      "{}the columns ({}) are not the usual ones. Say which to train on, with model.data.columns.text=NAME, "
      "model.data.columns.messages=NAME, or model.data.columns.prompt=NAME "
      "model.data.columns.completion=NAME. Preferences have `chosen` and `rejected` in place of `completion`",
      half, found);
}

void check_column_names(const ColumnNames& columns) {
  const size_t of_pair = columns.count("prompt") + columns.count("completion");
  const size_t alone = columns.count("text") + columns.count("messages");
  const size_t named = columns.size() - columns.count("images");
  const size_t of_preference = columns.count("prompt") + columns.count("chosen") + columns.count("rejected");
  if (of_pair != named && of_preference != named && (alone != 1 || named != 1)) {
    refuse(
        "model.data.columns must name `text`, or `messages`, or `prompt` with `completion` or with `chosen` "
        "and `rejected`");
  }
  const std::optional<ColumnSet> chosen = chosen_column_set(columns);
  if (chosen && chosen->first == chosen->second) {
    refuse("model.data.columns names one column for two roles, or an empty name");
  }
}

}  // namespace braise
