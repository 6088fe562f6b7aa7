// Posts JSON to a server, with a bearer token or an AWS signature.
#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "formats/aws/credentials.h"
#include "rewards/scorer.h"

namespace braise {

struct Endpoint {
  std::string url;
  std::string bearer;
  std::string aws_scope;                            // "REGION:SERVICE", if requests are signed.
  std::function<AwsCredentials()> aws_credentials;  // Likewise.
  std::string certificates;                         // Empty: the usual ones.
};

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

struct Reply {
  long status = 0;  // 0: none came, and `body` says why.
  std::string body;
  double retry_after_seconds = 0;
};

// One connection, which is kept open from one request to the next. No redirect is followed, so credentials go
// to one host only, and they are masked wherever a reply repeats them.
class Poster {
 public:
  Poster();

  // It ends within a second of a request to `stop`.
  Reply post(const Endpoint& endpoint, const std::string& body, double timeout_seconds, std::stop_token stop);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace braise
