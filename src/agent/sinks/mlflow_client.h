// Calls of MLflow's REST API.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>
#include <string>

#include "base/json.h"

namespace braise {

class MlflowError : public std::runtime_error {
 public:
  MlflowError(const std::string& message, std::string error_code)
      : std::runtime_error(message), code(std::move(error_code)) {}

  std::string code;  // Such as RESOURCE_DOES_NOT_EXIST. Empty if the server gave none.
};

class MlflowClient {
 public:
  // Credentials come from MLflow's own variables, in `environment` or else in ours. A call ends within a
  // second once `is_cancelled`.
  MlflowClient(std::string address, const std::map<std::string, std::string>& environment,
               std::function<bool()> is_cancelled);

  // `call` is such as "runs/create". Both throw MlflowError.
  Json post(const std::string& call, const Json& body) const {
    return request(call, "", "", json_text(body));
  }
  Json get(const std::string& call, const std::string& name, const std::string& value) const {
    return request(call, name, value, "");
  }

 private:
  Json request(const std::string& call, const std::string& name, const std::string& value,
               const std::string& body) const;

  std::string address_;
  std::string token_, user_, password_, certificates_;
  std::function<bool()> is_cancelled_;
};

}  // namespace braise
