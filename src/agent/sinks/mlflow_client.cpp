// One libcurl request for each call. Redirects are not followed, so credentials go to one host only.
#include "agent/sinks/mlflow_client.h"

#include <curl/curl.h>

#include <memory>

#include "base/error.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "hub/client.h"

namespace braise {
namespace {

constexpr long kCallSeconds = 60;
constexpr long kHttpOk = 200;
constexpr size_t kLongestMessage = 300;

size_t append_reply(const char* bytes, size_t /*size*/, size_t count, void* reply) {
  auto& text = *static_cast<std::string*>(reply);
  text.append(bytes, count);
  return text.size() > kMaxJsonFileBytes ? 0 : count;
}

int ask_if_cancelled(void* is_cancelled, curl_off_t /*unused*/, curl_off_t /*unused*/, curl_off_t /*unused*/,
                     curl_off_t /*unused*/) {
  return (*static_cast<std::function<bool()>*>(is_cancelled))() ? 1 : 0;
}

}  // namespace

MlflowClient::MlflowClient(std::string address, const std::map<std::string, std::string>& environment,
                           std::function<bool()> is_cancelled)
    : address_(std::move(address)), is_cancelled_(std::move(is_cancelled)) {
  const auto variable = [&](const char* name) {
    return environment.contains(name) ? environment.at(name) : environment_variable(name);
  };
  token_ = variable("MLFLOW_TRACKING_TOKEN");
  user_ = variable("MLFLOW_TRACKING_USERNAME");
  password_ = variable("MLFLOW_TRACKING_PASSWORD");
  certificates_ = variable("MLFLOW_TRACKING_SERVER_CERT_PATH");
}

Json MlflowClient::request(const std::string& call, const std::string& name, const std::string& value,
                           const std::string& body) const {
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
  CURL* const curl = handle.get();
  set_connection_options(curl);
  std::string url = fmt::format("{}/api/2.0/mlflow/{}", address_, call);
  if (body.empty()) {
    const std::unique_ptr<char, void (*)(void*)> escaped(
        curl_easy_escape(curl, value.data(), static_cast<int>(value.size())), curl_free);
    url += fmt::format("?{}={}", name, escaped.get());
  } else {
    curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body.c_str());
  }
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Content-Type: application/json"), curl_slist_free_all);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  if (!user_.empty()) {
    curl_easy_setopt(curl, CURLOPT_USERNAME, user_.c_str());
    curl_easy_setopt(curl, CURLOPT_PASSWORD, password_.c_str());
  } else if (!token_.empty()) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token_.c_str());
  }
  if (!certificates_.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, certificates_.c_str());
  std::string reply;
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, append_reply);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &reply);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT, kCallSeconds);
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // It need not wait for a name server that does not answer.
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, ask_if_cancelled);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &is_cancelled_);
  if (const CURLcode result = curl_easy_perform(curl); result != CURLE_OK)
    throw MlflowError(result == CURLE_ABORTED_BY_CALLBACK ? "it does not answer" : curl_easy_strerror(result),
                      "");

  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  Json document = unless_refused([&] { return parse_json(reply, "the reply"); }).value_or(Json());
  if (status == kHttpOk && document.is_object()) return document;
  const auto field = [&](const char* key) {
    return document.contains(key) && document[key].is_string() ? document[key].get<std::string>() : "";
  };
  throw MlflowError(
      fmt::format("{} gave HTTP {} {}", call, status, printable(field("message").substr(0, kLongestMessage))),
      field("error_code"));
}

}  // namespace braise
