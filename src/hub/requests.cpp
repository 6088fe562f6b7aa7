// libcurl makes the requests, and signs those for AWS.
#include "hub/requests.h"

#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "hub/client.h"

namespace braise {
namespace {

constexpr size_t kLongestJsonReply = size_t{8} << 20;

void mask_secret(std::string& text, const std::string& secret) {
  constexpr size_t kShortestMasked = 8;  // A shorter one may be a part of the reply by chance.
  for (size_t at = 0; secret.size() >= kShortestMasked && (at = text.find(secret, at)) != std::string::npos;
       ++at)
    text.replace(at, secret.size(), "********");
}

std::string payload_hash(const std::string& body) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(body.data()), body.size(), digest.data());
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace

std::string url_escaped(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.c_str(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

JsonConnection::JsonConnection() : curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail("libcurl could not start");
}

Reply JsonConnection::send(const Endpoint& endpoint, const std::string& body, double timeout_seconds,
                           std::function<bool()> is_cancelled) {
  CURL* const curl = curl_.get();
  curl_easy_reset(curl);
  set_connection_options(curl);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 0L);  // A judge says nothing while it thinks.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // It need not wait for a name server that does not answer.
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, std::lround(std::clamp(1000 * timeout_seconds, 1.0, 2e9)));
  curl_easy_setopt(curl, CURLOPT_URL, endpoint.url.c_str());
  if (!body.empty()) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  if (!endpoint.certificates.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, endpoint.certificates.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  const auto add_header = [&](const std::string& line) { curl_slist_append(headers.get(), line.c_str()); };
  std::ranges::for_each(endpoint.headers, add_header);
  const AwsCredentials keys = endpoint.aws_credentials ? endpoint.aws_credentials() : AwsCredentials();
  if (endpoint.aws_credentials) {
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, ("aws:amz:" + endpoint.aws_scope).c_str());
    curl_easy_setopt(curl, CURLOPT_USERNAME, keys.key_id.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, keys.secret.c_str());
    // libcurl sends it only to S3, and AWS's client for MLflow sends it always.
    add_header("X-Amz-Content-SHA256: " + payload_hash(body));
    if (!keys.session_token.empty()) add_header("X-Amz-Security-Token: " + keys.session_token);
  } else if (!endpoint.user.empty()) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, endpoint.user.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, endpoint.password.c_str());
  } else if (!endpoint.bearer.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, endpoint.bearer.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());

  Reply reply;
  const curl_write_callback take = [](char* bytes, size_t /*one*/, size_t count, void* text) -> size_t {
    return static_cast<std::string*>(text)->append(bytes, count).size() > kLongestJsonReply ? 0 : count;
  };
  const curl_xferinfo_callback goes_on = [](void* ask, auto... /*sizes*/) -> int {
    return (*static_cast<std::function<bool()>*>(ask))() ? 1 : 0;
  };
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply.body);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, goes_on);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &is_cancelled);
  switch (const CURLcode code = curl_easy_perform(curl)) {
    case CURLE_OK:
      break;
    case CURLE_OPERATION_TIMEDOUT:
      return {.body = fmt::format("no reply within {:g} s", timeout_seconds), .timed_out = true};
    case CURLE_ABORTED_BY_CALLBACK:
      return {.body = "it does not answer"};
    case CURLE_WRITE_ERROR:
      return {.body = "a reply above the limit of 8 MiB"};
    default:
      return {.body = curl_easy_strerror(code)};
  }
  curl_off_t pause = 0;
  curl_easy_getinfo(curl, CURLINFO_RETRY_AFTER, &pause);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  reply.retry_after_seconds = static_cast<double>(pause);
  for (const std::string& secret : {endpoint.bearer, keys.secret, keys.session_token})
    mask_secret(reply.body, secret);
  return reply;
}

}  // namespace braise
