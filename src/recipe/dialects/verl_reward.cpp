// Chooses the reward of a verl recipe.
#include "base/files.h"
#include "base/strings.h"
#include "job/judge_prompt.h"
#include "recipe/dialects/verl.h"
#include "recipe/settings.h"

namespace braise {
namespace {

constexpr const char* kJudgeKey = "training_config.reward_model.reward_kwargs";
constexpr size_t kLongestJudgePrompt = size_t{1} << 20;

// The text of these is not public, so each is a question of ours for the use that AWS's guide gives it.
struct PresetTemplate {
  std::string_view name, path, question;
};
constexpr std::string_view kOfAnyAnswer =
    "Is it correct, complete and clear? If it compares responses, are its verdict and its reasons sound?";
constexpr PresetTemplate kPresetTemplates[] = {
    {"summarize.jinja", "/opt/ml/code/verl/",
     "If the request is for a summary, does the answer keep the main points, add nothing false, and stay "
     "short and coherent? Otherwise, is it correct, complete and clear?"},
    {"faithfulness.jinja", "/opt/ml/code/verl/",
     "Does it answer the request, with every claim supported by the sources that the request gives?"},
    {"cot.jinja", "/opt/ml/code/verl/",
     "Is each step of its reasoning valid, and do the steps lead to a correct conclusion?"},
    {"evaluate.jinja", "/opt/ml/code/verl/", kOfAnyAnswer},
    {"grader.jinja", "bedrock/RLAIF/PandaLM/prompts/", kOfAnyAnswer}};

// Null for Braise's usual one.
Json judge_prompt(Settings& settings, const std::string& path) {
  std::error_code absent;
  if (path.empty()) return nullptr;
  for (const PresetTemplate& preset : kPresetTemplates) {
    const bool is_named = path == preset.name || path == fmt::format("{}{}", preset.path, preset.name);
    if (!is_named || fs::exists(path, absent)) continue;
    settings.warn(kJudgeKey,
                  "names the template {}, which only AWS's image has, so the judge is asked \"{}\" For other "
                  "criteria, name your own in llmj_prompt_template_path",
                  path, preset.question);
    return judge_prompt_asking(preset.question);
  }
  Json text;
  if (settings.check_exists(kJudgeKey, path))
    settings.attempt(kJudgeKey,
                     [&] { text = decode_text(read_file(absolute_path(path), kLongestJudgePrompt), path); });
  if (text.is_string() && trimmed(text.get<std::string>()).empty())
    settings.reject(kJudgeKey, "names the template {}, which is empty; write what the judge is to be asked",
                    path);
  return text;
}

Json judge_reward(Settings& settings, const Json& given) {
  Json judge = Json::object();
  Json all = given.is_object() ? given : Json::object();
  if (const Json sampling = value_at(all, "sampling_params"); sampling.is_object()) {
    all.erase("sampling_params");
    all.update(sampling);
  }
  const std::map<std::string, const char*> fields = {{"model_id", "model"},
                                                     {"range", "range"},
                                                     {"aws_region_name", "region"},
                                                     {"max_completion_tokens", "max_new_tokens"}};
  for (const auto& [name, value] : all.items()) {
    const bool is_count =
        value.is_number_integer() && value >= 0 && value <= (name == "max_workers" ? 512 : 100);
    // A judge is asked greedily, and at the standard tier.
    if (value.is_null() || is_among(name, {"top_p", "service_tier"}) || (name == "temperature" && value == 0))
      continue;
    if (fields.contains(name)) {
      judge[fields.at(name)] = value;
    } else if (name == "llmj_prompt_template_path") {
      if (const Json prompt = judge_prompt(settings, python_text(value)); !prompt.is_null())
        judge["prompt"] = prompt;
    } else if (name == "max_workers" && is_count && value > 0) {
      settings.fall_back("model.objective.reward_workers", value, kJudgeKey);
    } else if (name == "num_retries" && is_count) {
      settings.fall_back("model.objective.reward_retries", value, kJudgeKey);
    } else {
      settings.reject(kJudgeKey, "has {}: {}, which Braise cannot follow; remove it", name, json_text(value));
    }
  }
  return {{"judge", judge}};
}

}  // namespace

void translate_verl_reward(Settings& settings) {
  if (settings.has(kRewardKey) || settings.is_wrong(kRewardKey)) return;
  const std::string block = verl_key("custom_reward_function.");
  const std::string name = settings.text(block + "name");
  const Json keywords = settings.value(kJudgeKey);
  const bool has_judge = value_at(keywords, "reward_fn_name") == "llmj";
  if (settings.has(block + "lambda_arn")) {
    settings.translate(block + "lambda_arn", kRewardKey,
                       {{"lambda_arn", settings.value(block + "lambda_arn")}});
  } else if (settings.has(block + "path")) {
    Json reward = {{"python", settings.value(block + "path")}};
    if (!name.empty()) reward["function"] = name;
    for (const Json& more : {has_judge ? Json() : keywords, settings.value(block + "reward_kwargs")}) {
      if (!more.empty()) reward["kwargs"].update(more);
    }
    settings.translate(block + "path", kRewardKey, reward);
  } else if (has_judge) {
    settings.translate(kJudgeKey, kRewardKey, judge_reward(settings, value_at(keywords, "kwargs")));
  } else {
    const std::map<std::string, const char*> presets = {{"", "data_source"},
                                                        {"compute_score", "data_source"},
                                                        {"gsm8k", "gsm8k_strict"},
                                                        {"prime_math", "math"}};
    if (!presets.contains(name))
      settings.reject(block + "name",
                      "is {}, and Braise has only gsm8k and prime_math, since it runs no code that a model "
                      "wrote; name your own file in {}path",
                      name, block);
    settings.translate(block + "name", kRewardKey, presets.contains(name) ? presets.at(name) : "");
  }
}

}  // namespace braise
