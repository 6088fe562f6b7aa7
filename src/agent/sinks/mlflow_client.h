// Calls of MLflow's REST API.
#pragma once

#include <fmt/format.h>

#include <functional>
#include <map>
#include <stdexcept>
#include <string>

#include "base/json.h"
#include "hub/requests.h"

namespace braise {

class MlflowError : public std::runtime_error {
 public:
  MlflowError(const std::string& message, std::string error_code)
      : std::runtime_error(message), code(std::move(error_code)) {}

  std::string code;  // Such as RESOURCE_DOES_NOT_EXIST. Empty if the server gave none.
};

class MlflowClient {
 public:
  // `uri` is an address, or an ARN of SageMaker's. Credentials come from MLflow's variables or AWS's, in
  // `environment` or else in ours. A call ends within a second once `is_cancelled`.
  MlflowClient(const std::string& uri, const std::map<std::string, std::string>& environment,
               std::function<bool()> is_cancelled);

  // `call` is such as "runs/create". Both throw MlflowError.
  Json post(const std::string& call, const Json& body) const { return request(call, "", json_text(body)); }
  Json get(const std::string& call, const std::string& name, const std::string& value) const {
    return request(call, fmt::format("?{}={}", name, url_escaped(value)), "");
  }

 private:
  Json request(const std::string& call, const std::string& query, const std::string& body) const;

  Endpoint server_;
  std::function<bool()> is_cancelled_;
};

}  // namespace braise
