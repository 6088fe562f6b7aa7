// Reads model.objective.reward: a preset, a map that names one kind of reward, or a list of those.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/files.h"
#include "base/strings.h"
#include "hydra/scalars.h"
#include "recipe/secrets.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

// Each of these refuses with a message that follows the key's name.

void check_fields(const Json& given, const std::vector<std::string>& known) {
  for (const auto& [name, value] : given.items()) {
    if (std::ranges::count(known, name) == 0)
      refuse("has `{}`, where it takes only {}", name, fmt::join(known, ", "));
  }
}

std::string text_in(const Json& given, const char* name) {
  const Json value = given.value(name, Json(""));
  if (!value.is_string()) refuse("needs a text for `{}`", name);
  return value;
}

std::string read_preset(const std::string& name) {
  if (std::ranges::count(kRewardPresets, name) > 0) return name;
  const std::string nearest = nearest_word(name, kRewardPresets);
  refuse(
      "must be one of {}, or {{command: [WORD, ...]}}, {{url: ...}}, {{lambda_arn: ...}} or {{judge: ...}}{}",
      fmt::join(kRewardPresets, ", "), nearest.empty() ? "" : fmt::format(". Did you mean {}?", nearest));
}

std::vector<std::string> read_command(const Json& words) {
  if (!words.is_array() || words.empty() || std::any_of(words.begin(), words.end(), [](const Json& word) {
        return word.is_structured() || word.is_null();
      }))
    refuse("needs its command as a list of words, as in {{command: [WORD, ...]}}");
  std::vector<std::string> command;
  for (const Json& word : words)
    command.push_back(word.is_string() ? word.get<std::string>() : json_text(word));
  // The nodes of a cluster start in another folder.
  for (std::string& word : command) {
    std::error_code no_such_file;
    const bool is_program_on_path = &word == &command.front() && word.find('/') == std::string::npos;
    if (!is_program_on_path && fs::is_regular_file(word, no_such_file)) word = fs::absolute(word);
  }
  return command;
}

void read_address(const Json& given, RewardPart& part) {
  part.url = text_in(given, "url");
  part.bearer_from = text_in(given, "bearer_from");
  if (!part.url.starts_with("http://") && !part.url.starts_with("https://"))
    refuse("needs a `url` that starts with http:// or https://");
  // Under any other name, a value in env_vars would be written to the run's files.
  if (!part.bearer_from.empty() &&
      (part.bearer_from != keep_only(part.bearer_from, "", '_') || !is_secret_variable(part.bearer_from)))
    refuse(
        "needs in `bearer_from` the name of a variable that has TOKEN or KEY in it, and not the token "
        "itself");
}

void read_judge(const Json& written, RewardPart& part) {
  const Json given = written.is_object() ? written : Json{{"model", written}};
  check_fields(given, {"model", "url", "bearer_from", "region", "prompt", "range", "max_new_tokens"});
  JudgeSpec& judge =
      part.judge.emplace(text_in(given, "model"), text_in(given, "prompt"), text_in(given, "region"));
  constexpr std::string_view kBedrock = "bedrock/";
  if (given.contains("url") && !judge.model.empty()) {
    read_address(given, part);
  } else if (judge.model.starts_with(kBedrock)) {
    judge.model.erase(0, kBedrock.size());
  } else {
    refuse(
        "needs a judge's `model`: bedrock/MODEL_ID, or a name together with the `url` of an OpenAI-style "
        "server");
  }
  const Json range = given.value("range", Json(judge.range));
  if (!range.is_array() || range.size() != 2 || !range[0].is_number() || !range[1].is_number() ||
      range[0] >= range[1])
    refuse("needs a judge's `range` as [LOWEST, HIGHEST]");
  judge.range = range;
  const Json tokens = given.value("max_new_tokens", Json(judge.max_new_tokens));
  if (!tokens.is_number_integer() || tokens < 1)
    refuse("needs a judge's `max_new_tokens` as a whole number above 0");
  judge.max_new_tokens = tokens;
}

void read_function(const Json& given, RewardPart& part) {
  check_fields(given, {"python", "function", "kwargs", "weight"});
  const Json keywords = given.value("kwargs", Json::object());
  if (!keywords.is_object()) refuse("needs a map for `kwargs`");
  const std::string function = text_in(given, "function");
  part.command = read_command(Json::array({"python3", text_in(given, "python")}));
  part.command.insert(part.command.end(),
                      {function.empty() ? "compute_score" : function, json_text(keywords)});
  part.calls_function = true;
}

RewardPart read_part(const Json& given) {
  RewardPart part;
  if (given.contains("command")) {
    check_fields(given, {"command", "weight"});
    part.command = read_command(given["command"]);
  } else if (given.contains("python")) {
    read_function(given, part);
  } else if (given.contains("judge")) {
    check_fields(given, {"judge", "weight"});
    read_judge(given["judge"], part);
  } else if (given.contains("url")) {
    check_fields(given, {"url", "bearer_from", "weight"});
    read_address(given, part);
  } else if (given.contains("lambda_arn")) {
    check_fields(given, {"lambda_arn", "weight"});
    part.lambda_arn = text_in(given, "lambda_arn");
    if (!is_lambda_arn(part.lambda_arn))
      refuse("needs a `lambda_arn` such as arn:aws:lambda:REGION:ACCOUNT:function:NAME");
  } else if (given.contains("preset")) {
    check_fields(given, {"preset", "weight"});
    part.preset = read_preset(text_in(given, "preset"));
  } else {
    part.preset = read_preset(given.is_string() ? given.get<std::string>() : "");
  }
  if (!given.contains("weight")) return part;
  if (!given["weight"].is_number() || !std::isfinite(given["weight"].get<double>()))
    refuse("needs a number for `weight`");
  part.weight = given["weight"];
  return part;
}

}  // namespace

std::optional<RewardSpec> read_reward(Settings& settings) {
  if (!settings.has(kRewardKey) || settings.is_wrong(kRewardKey)) return std::nullopt;
  const Json given = settings.value(kRewardKey);
  RewardSpec reward{.timeout_seconds = settings.number("model.objective.reward_timeout_seconds"),
                    .retries = settings.integer("model.objective.reward_retries")};
  settings.read("model.objective.reward_workers", reward.workers);
  std::vector<std::string> files;  // As written, since the nodes may start in another folder.
  const std::string fault = refusal_of([&] {
    Secrets secrets;
    secrets.collect(*settings.find(kRewardKey));
    if (settings.find(kRewardKey)->any(&ConfigValue::secret) ||
        secrets.mask(json_text(given)) != json_text(given))
      refuse(
          "holds a secret, which would be written to the run's files. A command reads it from env_vars, and "
          "an address from the variable that `bearer_from` names");
    for (const Json& part : given.is_array() && !given.empty() ? given : Json::array({given})) {
      if (reward.parts.emplace_back(read_part(part)).calls_function) files.push_back(part["python"]);
    }
    const bool stands_alone = reward.parts.size() == 1 && settings.text("model.objective.name") != "grpo";
    if (!stands_alone && std::ranges::count(reward.parts, "choice", &RewardPart::preset) > 0)
      refuse(
          "has `choice`, which scores likelihoods and not a written answer, so it works only alone and in "
          "validation");
  });
  for (const std::string& file : files) settings.check_exists(kRewardKey, file);
  if (fault.empty()) return reward;
  settings.reject(kRewardKey, "{}", fault);
  return std::nullopt;
}

}  // namespace braise
