// A model as the reward: what it is asked, through OpenAI's chat completions or Bedrock's Converse, and how
// its score is found.
#include "base/numbers.h"
#include "base/strings.h"
#include "job/judge_prompt.h"
#include "rewards/remote/service.h"
#include "text/chat/chat_input.h"
#include "text/jinja/template.h"

namespace braise {
namespace {

std::string text_of_prompt(const Json& prompt) {
  if (prompt.is_string()) return prompt;
  if (prompt.size() == 1 && prompt[0]["content"].is_string()) return prompt[0]["content"];
  std::string text;
  for (const Json& message : prompt) {
    const Json& content = message["content"];
    text += fmt::format("{}{}: {}", text.empty() ? "" : "\n\n", message["role"].get<std::string>(),
                        content.is_string() ? content.get<std::string>() : json_text(content));
  }
  return text;
}

std::string render(const jinja::Template& form, const JudgeSpec& judge, const Question& question,
                   const std::string& answer) {
  const Json given = {{"prompt", text_of_prompt(question.prompt)},
                      {"model_output", answer},
                      {"response", answer},
                      {"ground_truth", question.references.empty() ? "" : question.references.front()},
                      {"record", without_binary(question.record)},
                      {"lowest", judge.range[0]},
                      {"highest", judge.range[1]}};
  const auto variables = [&] {
    jinja::Variables all;
    for (const auto& [name, value] : given.get_ref<const Json::object_t&>())
      all.emplace_back(name, jinja::from_json(value, kFromTemplate));
    return all;
  };
  return form.render(variables, {}).text.bytes;
}

// A bare number, or else the last "score", since a judge may first quote the answer or change its mind.
double score_in(std::string_view text, const JudgeSpec& judge) {
  constexpr std::string_view kField = "\"score\"";
  if (const size_t end = text.rfind(kThinkClose); end != std::string_view::npos)
    text.remove_prefix(end + kThinkClose.size());
  if (const size_t field = text.rfind(kField); field != std::string_view::npos) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(": \t\r\n\"", field + kField.size())));
    text = text.substr(0, text.find_first_of(",}\"\n"));
  }
  const std::optional<double> score = parse_number<double>(trimmed(text));
  if (score && *score >= judge.range[0] && *score <= judge.range[1]) return *score;
  refuse(R"(its text must be a number from {:g} to {:g}, or hold one as {{"score": NUMBER}})", judge.range[0],
         judge.range[1]);
}

// Null if there is nothing at `pointer`.
Json value_in(const Json& reply, const char* pointer) {
  const Json::json_pointer place(pointer);
  return reply.contains(place) ? reply[place] : Json();
}

// A reply that was cut off may hold a score that the judge only considered.
void refuse_if_cut_off(bool is_cut_off) {
  if (is_cut_off) refuse("it was cut off; raise the judge's max_new_tokens");
}

using Ask = std::function<std::string(const Question&, const std::string&)>;

Service openai_judge(const RewardPart& part, const Ask& ask, const Variables& environment) {
  const JudgeSpec& judge = part.judge.value();
  const auto request = [judge, ask](int64_t /*id*/, const Question& question, const std::string& answer) {
    return Json{{"model", judge.model},
                {"messages", Json::array({{{"role", "user"}, {"content", ask(question, answer)}}})},
                {"temperature", 0},
                {"max_tokens", judge.max_new_tokens}};
  };
  const auto read = [judge](int64_t /*id*/, const Json& reply) {
    refuse_if_cut_off(value_in(reply, "/choices/0/finish_reason") == "length");
    const Json text = value_in(reply, "/choices/0/message/content");
    return score_in(text.is_string() ? text.get<std::string>() : "", judge);
  };
  constexpr std::string_view kCall = "/chat/completions";
  std::string base = part.url;
  while (base.ends_with('/')) base.pop_back();
  return {fmt::format("the judge {} at {}", judge.model, part.url),
          web_endpoint(base.ends_with(kCall) ? base : base.append(kCall), part, environment), request, read};
}

Service bedrock_judge(const JudgeSpec& judge, const Ask& ask, const Variables& environment) {
  std::string region = judge.region;
  for (const char* name : {"AWS_REGION", "AWS_DEFAULT_REGION"})
    region = region.empty() ? variable(environment, name) : region;
  if (region.empty())
    refuse("the judge {} on Bedrock needs a region; give the judge a `region`, or set AWS_REGION",
           judge.model);
  const auto request = [judge, ask](int64_t /*id*/, const Question& question, const std::string& answer) {
    const Json content = Json::array({{{"text", ask(question, answer)}}});
    return Json{{"messages", Json::array({{{"role", "user"}, {"content", content}}})},
                {"inferenceConfig", {{"maxTokens", judge.max_new_tokens}, {"temperature", 0}}}};
  };
  const auto read = [judge](int64_t /*id*/, const Json& reply) {
    refuse_if_cut_off(value_in(reply, "/stopReason") == "max_tokens");
    std::string text;
    // Reasoning comes in blocks of another kind.
    for (const Json& block : value_in(reply, "/output/message/content")) {
      if (const Json piece = value_in(block, "/text"); piece.is_string()) text += piece.get<std::string>();
    }
    return score_in(text, judge);
  };
  return {fmt::format("the judge {} on Bedrock", judge.model),
          aws_endpoint({"bedrock-runtime", "bedrock", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"}, region,
                       "/model/{}/converse", judge.model, environment),
          request, read};
}

}  // namespace

Service judge_service(const RewardPart& part, const Variables& environment) {
  const JudgeSpec& judge = part.judge.value();
  const jinja::Template form(judge.prompt.empty() ? judge_prompt_asking() : judge.prompt,
                             "the judge's prompt");
  if (!form.mentions("model_output") && !form.mentions("response"))
    refuse("the judge's prompt never shows it the answer; write {{{{ model_output }}}} where that belongs");
  const Ask ask = [form, judge](const Question& question, const std::string& answer) {
    return render(form, judge, question, answer);
  };
  return part.url.empty() ? bedrock_judge(judge, ask, environment) : openai_judge(part, ask, environment);
}

}  // namespace braise
