// A user's own reward function: behind an address, with a command's contract, or a Lambda, with HyperPod's.
#include "base/strings.h"
#include "rewards/remote/service.h"

namespace braise {
namespace {

// AWS's examples look for the answer and the reference under several names, so a sample has them all.
Json lambda_sample(int64_t id, const Question& question, const std::string& answer) {
  Json sample = question.record.is_object() ? without_binary(question.record) : Json::object();
  Json messages = question.prompt.is_array()
                      ? question.prompt
                      : Json::array({{{"role", "user"}, {"content", question.prompt}}});
  messages.push_back({{"role", "assistant"}, {"content", answer}});
  sample.update(
      {{"id", std::to_string(id)}, {"messages", messages}, {"prompt", messages}, {"response", answer}});
  if (question.references.empty()) return sample;
  const std::string& truth = question.references.front();
  const auto add = [&](const char* field, const char* inner, Json value) {
    if (sample[field].is_null() || sample[field].is_object()) sample[field].emplace(inner, std::move(value));
  };
  sample.emplace("reference_answer", truth);
  add("reward_model", "ground_truth", truth);
  add("extra_info", "reference_answer", {{"text", truth}});
  return sample;
}

double read_lambda_reply(int64_t id, const Json& reply) {
  Json results = reply;
  if (reply.contains("statusCode") && reply["statusCode"] == 200 && reply.contains("body")) {
    const Json& body = reply["body"];
    results =
        body.is_string()
            ? unless_refused([&] { return parse_json(body.get<std::string>(), "the body"); }).value_or(Json())
            : body;
  }
  const bool is_ours = results.is_array() && results.size() == 1 && results[0].contains("id") &&
                       (results[0]["id"] == std::to_string(id) || results[0]["id"] == id);
  if (const auto reward =
          is_ours ? as_reward(results[0].value("aggregate_reward_score", Json())) : std::nullopt)
    return *reward;
  refuse(
      R"(it must be such as [{{"id": "{}", "aggregate_reward_score": 1.0}}], with the sample's id and a finite score)",
      id);
}

double read_address_reply(int64_t id, const Json& reply) {
  const bool is_ours = reply.is_object() && reply.value("id", Json(id)) == id;
  if (const auto reward = is_ours ? as_reward(reply.value("reward", Json())) : std::nullopt) return *reward;
  refuse(R"(it must be such as {{"id": {}, "reward": 1.0}}, with the request's id and a finite reward)", id);
}

}  // namespace

Service address_service(const RewardPart& part, const Variables& environment) {
  return {"the reward at " + part.url, web_endpoint(part.url, part, environment), reward_request,
          read_address_reply};
}

Service lambda_service(const RewardPart& part, const Variables& environment) {
  const std::string region = split(part.lambda_arn, ':').at(3);
  return {"the Lambda " + part.lambda_arn,
          aws_endpoint({"lambda", "lambda", "AWS_ENDPOINT_URL_LAMBDA"}, region,
                       "/2015-03-31/functions/{}/invocations", part.lambda_arn, environment),
          [](int64_t id, const Question& question, const std::string& answer) {
            return Json::array({lambda_sample(id, question, answer)});
          },
          read_lambda_reply};
}

}  // namespace braise
