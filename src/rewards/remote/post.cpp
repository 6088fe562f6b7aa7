// libcurl makes the requests, and signs those for AWS.
#include "rewards/remote/post.h"

#include <curl/curl.h>

#include <cmath>

#include "base/system/installation.h"
#include "base/system/process.h"
#include "data/readers/arrow_loader.h"
#include "hub/client.h"

namespace braise {
namespace {

constexpr size_t kLongestReply = size_t{8} << 20;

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

void mask(std::string& text, const std::string& secret) {
  constexpr size_t kShortestMasked = 8;  // A shorter one may be a part of the reward by chance.
  for (size_t at = 0; secret.size() >= kShortestMasked && (at = text.find(secret, at)) != std::string::npos;
       ++at)
    text.replace(at, secret.size(), "********");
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
  const std::unique_ptr<char, void (*)(void*)> escaped(curl_easy_escape(nullptr, resource.c_str(), 0),
                                                       curl_free);
  const std::string bundle = variable(environment, "AWS_CA_BUNDLE");
  Endpoint endpoint{
      .url = base + fmt::format(fmt::runtime(path), escaped.get()),
      .aws_scope = fmt::format("{}:{}", region, service.signs_as),
      .aws_credentials = credentials_source(environment, bundle.empty() ? certificate_bundle() : bundle),
      .certificates = bundle};
  if (endpoint.aws_credentials().key_id.empty())
    refuse(
        "the reward {} needs AWS credentials, and there are none. Give the job a role, or set AWS_PROFILE or "
        "AWS_ACCESS_KEY_ID",
        resource);
  return endpoint;
}

Poster::Poster() : curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail("libcurl could not start");
}

Reply Poster::post(const Endpoint& endpoint, const std::string& body, double timeout_seconds,
                   std::stop_token stop) {
  CURL* const curl = curl_.get();
  curl_easy_reset(curl);
  set_connection_options(curl);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 0L);  // A judge says nothing while it thinks.
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, std::lround(std::clamp(1000 * timeout_seconds, 1.0, 2e9)));
  curl_easy_setopt(curl, CURLOPT_URL, endpoint.url.c_str());
  curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  if (!endpoint.certificates.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, endpoint.certificates.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  const AwsCredentials keys = endpoint.aws_credentials ? endpoint.aws_credentials() : AwsCredentials();
  if (endpoint.aws_credentials) {
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, ("aws:amz:" + endpoint.aws_scope).c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, keys.key_id.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, keys.secret.c_str());
    if (!keys.session_token.empty())
      curl_slist_append(headers.get(), ("X-Amz-Security-Token: " + keys.session_token).c_str());
  } else if (!endpoint.bearer.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, endpoint.bearer.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());

  Reply reply;
  const curl_write_callback take = [](char* bytes, size_t /*one*/, size_t count, void* text) -> size_t {
    return static_cast<std::string*>(text)->append(bytes, count).size() > kLongestReply ? 0 : count;
  };
  const curl_xferinfo_callback goes_on = [](void* token, auto... /*sizes*/) -> int {
    return static_cast<std::stop_token*>(token)->stop_requested() ? 1 : 0;
  };
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply.body);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, goes_on);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &stop);
  const CURLcode code = curl_easy_perform(curl);
  if (code == CURLE_OPERATION_TIMEDOUT)
    return {0,
            fmt::format("no reply within {:g} s (model.objective.reward_timeout_seconds)", timeout_seconds)};
  if (code != CURLE_OK)
    return {0, code == CURLE_WRITE_ERROR ? "a reply above the limit of 8 MiB" : curl_easy_strerror(code)};
  curl_off_t pause = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &pause);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  reply.retry_after_seconds = static_cast<double>(pause);
  for (const std::string& secret : {endpoint.bearer, keys.secret, keys.session_token})
    mask(reply.body, secret);
  return reply;
}

}  // namespace braise
