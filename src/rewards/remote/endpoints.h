// Finds a server's address and credentials in the job's variables.
#pragma once

#include <string>

#include "hub/requests.h"
#include "rewards/scorer.h"

namespace braise {

// From `environment`, or else from ours. "" if neither has it.
std::string variable(const Variables& environment, const std::string& name);

// The token comes from the variable that `part` names.
Endpoint web_endpoint(const std::string& url, const RewardPart& part, const Variables& environment);

struct AwsService {
  const char* host;      // "bedrock-runtime"
  const char* signs_as;  // "bedrock"
  const char* endpoint_variable;
};
// `path` has {} in place of `resource`, which is escaped.
Endpoint aws_endpoint(const AwsService& service, const std::string& region, std::string_view path,
                      const std::string& resource, const Variables& environment);

// Has `endpoint` sign its requests for `scope`, "REGION:SERVICE". Refuses if there are no credentials, which
// `user` is then said to need.
void sign_for_aws(Endpoint& endpoint, const std::string& scope, const std::string& user,
                  const Variables& environment);

}  // namespace braise
