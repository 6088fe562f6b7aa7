// AWS credentials from the SDK's own chain: variables, profiles, and a container's or instance's role. The
// SDK is in braise-arrow.so.
#pragma once

#include <string>

namespace braise {

struct AwsCredentials {
  std::string key_id, secret, session_token;  // All empty if there are none.

  bool operator==(const AwsCredentials&) const = default;
};

// The first call must come from the main thread. Later ones get renewed credentials once those are due.
extern "C" [[gnu::visibility("default")]] void braise_find_aws_credentials(const std::string& certificates,
                                                                           AwsCredentials& found);

}  // namespace braise
