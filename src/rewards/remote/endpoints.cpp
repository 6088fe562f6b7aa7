// Follows the variables of AWS's own clients.
#include "rewards/remote/endpoints.h"

#include "base/system/installation.h"
#include "base/system/process.h"
#include "data/readers/arrow_loader.h"

namespace braise {
namespace {

std::function<AwsCredentials()> credentials_source(const Variables& environment,
                                                   const std::string& certificates) {
  // The SDK sees only our own environment.
  if (environment.contains("AWS_ACCESS_KEY_ID")) {
    return [given = AwsCredentials{
                environment.at("AWS_ACCESS_KEY_ID"), variable(environment, "AWS_SECRET_ACCESS_KEY"),
                environment.contains("AWS_SESSION_TOKEN") ? environment.at("AWS_SESSION_TOKEN") : ""}] {
      return given;
    };
  }
  auto* const find = load_from_arrow_module<decltype(braise_find_aws_credentials)>(
      "braise_find_aws_credentials", "the AWS client");
  return [find, certificates] {
    AwsCredentials found;
    find(certificates, found);
    return found;
  };
}

}  // namespace

std::string variable(const Variables& environment, const std::string& name) {
  return environment.contains(name) ? environment.at(name) : environment_variable(name);
}

Endpoint web_endpoint(const std::string& url, const RewardPart& part, const Variables& environment) {
  Endpoint endpoint{url, part.bearer_from.empty() ? "" : variable(environment, part.bearer_from)};
  if (!part.bearer_from.empty() && endpoint.bearer.empty())
    refuse("the reward at {} takes its token from the variable {}, which is not set", part.url,
           part.bearer_from);
  return endpoint;
}

Endpoint aws_endpoint(const AwsService& service, const std::string& region, std::string_view path,
                      const std::string& resource, const Variables& environment) {
  std::string base = variable(environment, service.endpoint_variable);
  if (base.empty()) base = variable(environment, "AWS_ENDPOINT_URL");
  if (base.empty())
    base = fmt::format("https://{}.{}.amazonaws.com{}", service.host, region,
                       region.starts_with("cn-") ? ".cn" : "");
  while (base.ends_with('/')) base.pop_back();
  Endpoint endpoint{base + fmt::format(fmt::runtime(path), url_escaped(resource))};
  sign_for_aws(endpoint, fmt::format("{}:{}", region, service.signs_as), "the reward " + resource,
               environment);
  return endpoint;
}

void sign_for_aws(Endpoint& endpoint, const std::string& scope, const std::string& user,
                  const Variables& environment) {
  const std::string bundle = variable(environment, "AWS_CA_BUNDLE");
  if (endpoint.certificates.empty()) endpoint.certificates = bundle;
  endpoint.aws_scope = scope;
  endpoint.aws_credentials = credentials_source(environment, bundle.empty() ? certificate_bundle() : bundle);
  if (endpoint.aws_credentials().key_id.empty())
    refuse(
        "{} needs AWS credentials, and there are none. Give the job a role, or set AWS_PROFILE or "
        "AWS_ACCESS_KEY_ID",
        user);
}

}  // namespace braise
