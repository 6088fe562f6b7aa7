// Each call has a connection of its own, since calls are seconds apart.
#include "agent/sinks/mlflow_client.h"

#include "base/error.h"
#include "base/terminal.h"
#include "formats/aws/managed_mlflow.h"
#include "rewards/remote/endpoints.h"

namespace braise {
namespace {

constexpr double kCallSeconds = 60;
constexpr long kHttpOk = 200;
constexpr size_t kLongestMessage = 300;

Endpoint mlflow_server(const std::string& uri, const Variables& environment) {
  Endpoint server{.url = uri,
                  .bearer = variable(environment, "MLFLOW_TRACKING_TOKEN"),
                  .user = variable(environment, "MLFLOW_TRACKING_USERNAME"),
                  .password = variable(environment, "MLFLOW_TRACKING_PASSWORD"),
                  .certificates = variable(environment, "MLFLOW_TRACKING_SERVER_CERT_PATH")};
  const std::optional<ManagedMlflow> managed = parse_mlflow_arn(uri);
  if (!managed) return server;
  if (!variable(environment, "SAGEMAKER_MLFLOW_ASSUME_ROLE_ARN").empty())
    refuse(
        "SAGEMAKER_MLFLOW_ASSUME_ROLE_ARN is set, but Braise reaches MLflow with the job's own role; give "
        "that "
        "role access, and unset the variable");
  const std::string custom = variable(environment, "SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT");
  server.url = custom.empty() ? managed->address : custom;
  while (server.url.ends_with('/')) server.url.pop_back();
  server.headers = {managed->header};
  sign_for_aws(server, managed->scope, "MLflow at " + uri, environment);
  return server;
}

}  // namespace

MlflowClient::MlflowClient(const std::string& uri, const std::map<std::string, std::string>& environment,
                           std::function<bool()> is_cancelled)
    : server_(mlflow_server(uri, environment)), is_cancelled_(std::move(is_cancelled)) {}

Json MlflowClient::request(const std::string& call, const std::string& query, const std::string& body) const {
  Endpoint endpoint = server_;
  endpoint.url += fmt::format("/api/2.0/mlflow/{}{}", call, query);
  const Reply reply = JsonConnection().send(endpoint, body, kCallSeconds, is_cancelled_);
  if (reply.status == 0) throw MlflowError(reply.body, "");
  Json document = unless_refused([&] { return parse_json(reply.body, "the reply"); }).value_or(Json());
  if (reply.status == kHttpOk && document.is_object()) return document;
  const auto field = [&](const char* key) {
    return document.contains(key) && document[key].is_string() ? document[key].get<std::string>() : "";
  };
  throw MlflowError(fmt::format("{} gave HTTP {} {}", call, reply.status,
                                printable(field("message").substr(0, kLongestMessage))),
                    field("error_code"));
}

}  // namespace braise
