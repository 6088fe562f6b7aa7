// Sends JSON to a server, with a bearer token, a password or an AWS signature.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "formats/aws/credentials.h"

namespace braise {

struct Endpoint {
  std::string url;
  std::string bearer;
  std::string user, password;                       // These win over `bearer`.
  std::string aws_scope;                            // "REGION:SERVICE", if requests are signed.
  std::function<AwsCredentials()> aws_credentials;  // Likewise.
  std::string certificates;                         // Empty: the usual ones.
  std::vector<std::string> headers;                 // Each is "Name: value".
};

struct Reply {
  long status = 0;  // 0: none came, and `body` says why.
  std::string body;
  double retry_after_seconds = 0;
  bool timed_out = false;
};

// For a part of a path or of a query.
std::string url_escaped(const std::string& text);

// It is kept open from one request to the next. No redirect is followed, so credentials go to one host only,
// and they are masked wherever a reply repeats them.
class JsonConnection {
 public:
  JsonConnection();

  // A POST, or a GET if `body` is empty. It ends within a second once `is_cancelled`.
  Reply send(const Endpoint& endpoint, const std::string& body, double timeout_seconds,
             std::function<bool()> is_cancelled);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace braise
