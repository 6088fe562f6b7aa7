// Downloads with libcurl: redirects, retries, resuming and checksums.
#include "hub/client.h"

#include <curl/curl.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/strings.h"
#include "base/system/installation.h"
#include "base/system/process.h"
#include "base/terminal.h"

namespace braise {
namespace {

constexpr int kMaxFailures = 5;  // In a row, with no new byte between them.
constexpr int kMaxRedirects = 10;
constexpr int64_t kLongestWaitSeconds = 300;
constexpr size_t kLongestReason = 300;
// The Hub serves larger files only over its Xet protocol.
constexpr int64_t kLargestDownload = 50'000'000'000;

bool is_hex(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// "https://host:443", or "" if this is no URL. Unlike the URL it holds no password or signature.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owned(text, curl_free);
    return std::string(text != nullptr ? text : "");
  };
  return fmt::format("{}://{}:{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT));
}

// A reply that is kept in memory.
struct TextDownload {
  std::string content;
  size_t room;

  void receive_from(CURL* curl) {
    const curl_write_callback take = [](char* bytes, size_t /*one*/, size_t size, void* target) -> size_t {
      auto& [content, room] = *static_cast<TextDownload*>(target);
      if (content.size() + size > room) return 0;
      content.append(bytes, size);
      return size;
    };
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
  }
};

std::string url_escaped(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

// A mirror may use tags of its own, and then the size is all there is to check.
bool has_checksum(const RemoteFile& file, const fs::path& path) {
  const bool is_git_hash = is_hex(file.etag, 40);
  if (!is_git_hash && !is_hex(file.etag, 64)) return true;
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  EVP_DigestInit_ex(hash.get(), is_git_hash ? EVP_sha1() : EVP_sha256(), nullptr);
  const std::string git_header = fmt::format("blob {}", file.size);
  if (is_git_hash) EVP_DigestUpdate(hash.get(), git_header.c_str(), git_header.size() + 1);
  const MappedFile content(path);
  constexpr size_t kPiece = size_t{16} << 20;
  for (size_t at = 0; at < content.bytes().size(); at += kPiece) {
    const std::string_view piece = content.bytes().substr(at, kPiece);
    EVP_DigestUpdate(hash.get(), piece.data(), piece.size());
    content.release_pages();
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal_ex(hash.get(), digest.data(), &length);
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + length, "")) == file.etag;
}

}  // namespace

void set_connection_options(CURL* curl) {
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "braise");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 1L << 19);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  const long timeout = std::strtol(environment_variable("HF_HUB_DOWNLOAD_TIMEOUT").c_str(), nullptr, 10);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, timeout > 0 ? std::min(timeout, 3600L) : 30L);
  for (const std::string& bundle :
       {certificate_bundle(), environment_variable("CURL_CA_BUNDLE"),
        environment_variable("REQUESTS_CA_BUNDLE"), environment_variable("SSL_CERT_FILE")}) {
    if (!bundle.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, bundle.c_str());  // The last wins.
  }
  if (const std::string folder = environment_variable("SSL_CERT_DIR"); !folder.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder.c_str());
  }
}

struct HubClient::Reply {
  long status = 0;      // 0 if the transfer failed.
  std::string failure;  // Why the transfer failed.
  bool permanent = false;
  bool from_hub = true;  // False if it is from the storage that the Hub redirected to.
  std::string location;
  std::map<std::string, std::string> headers;

  std::string header(const std::string& name) const { return headers.contains(name) ? headers.at(name) : ""; }
};

// Where a download's bytes go.
struct HubClient::Body {
  CURL* curl;
  const RemoteFile& file;
  const ShowProgress& show_progress;
  AppendFile output;
  fs::path path;
  int64_t size;  // So far.
  bool started = false;
  std::exception_ptr error;  // Kept, because an exception may not unwind through libcurl.

  static size_t receive(char* bytes, size_t, size_t count, void* self) {
    Body& body = *static_cast<Body*>(self);
    try {
      body.write({bytes, count});
      return count;
    } catch (...) {
      body.error = std::current_exception();
      return 0;
    }
  }

  void write(std::string_view bytes) {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    if (status != 200 && status != 206) return;
    if (!std::exchange(started, true) && status == 200) {  // The server sends it all, whatever we asked for.
      fs::resize_file(path, 0);
      size = 0;
    }
    size += std::ssize(bytes);
    if (size > file.size) fail("{} is larger than the {} bytes that the Hub announced", file.name, file.size);
    output.write(bytes);
    show_progress(
        fmt::format("Downloading {}: {} of {}", file.name, format_bytes(size), format_bytes(file.size)));
  }
};

bool is_commit(std::string_view text) {
  return is_hex(text, 40);
}

HubClient::HubClient(RepoKind kind, const std::string& name, std::string token, ShowProgress show_progress)
    : kind_(kind),
      name_(name),
      path_(kind == RepoKind::kDataSet ? "datasets/" + name : name),
      token_(std::move(token)),
      endpoint_(environment_variable("HF_ENDPOINT")),
      show_progress_(std::move(show_progress)),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) fail("libcurl could not start");
  if (endpoint_.empty()) endpoint_ = "https://huggingface.co";
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
  if (!origin_of(endpoint_).starts_with("http"))
    refuse("HF_ENDPOINT must be a URL that starts with https:// or http://");
  if (std::ranges::any_of(token_, [](unsigned char letter) { return letter <= ' ' || letter > '~'; })) {
    refuse("the Hugging Face token holds white space or other characters that no token has; copy it again");
  }
}

HubClient::Reply HubClient::request_once(const std::string& url, bool with_token, Body* body,
                                         std::string* text) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);
  set_connection_options(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all);
  if (with_token && !token_.empty())
    curl_slist_append(headers.get(), ("Authorization: Bearer " + token_).c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  TextDownload download{"", kMaxJsonFileBytes};
  if (text != nullptr) {
    download.receive_from(curl);
  } else if (body == nullptr) {
    curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
  } else {
    body->started = false;
    if (body->size > 0) curl_easy_setopt(curl, CURLOPT_RANGE, fmt::format("{}-", body->size).c_str());
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Body::receive);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
  }

  const CURLcode code = curl_easy_perform(curl);
  if (body != nullptr && body->error) std::rethrow_exception(body->error);
  if (text != nullptr) *text = std::move(download.content);
  Reply reply;
  if (code != CURLE_OK) {
    reply.permanent = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    reply.failure = curl_easy_strerror(code);
    if (reply.permanent) reply.failure += " (SSL_CERT_FILE names the certificates to trust)";
    return reply;
  }
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &reply.status);
  char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  if (location != nullptr) reply.location = location;
  for (const char* name : {"x-repo-commit", "x-linked-etag", "x-linked-size", "x-error-code", "etag",
                           "content-length", "retry-after", "ratelimit", "x-error-message"}) {
    curl_header* header = nullptr;
    if (curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK)
      reply.headers[name] = header->value;
  }
  return reply;
}

std::string HubClient::file_url(const std::string& revision, const std::string& name) const {
  std::string url = fmt::format("{}/{}/resolve/{}", endpoint_, path_, revision);
  for (const std::string& part : split(name, '/')) url += "/" + url_escaped(part);
  return url;
}

// Follows redirects by hand, so that the token goes only to the Hub and the Hub's own headers are kept.
HubClient::Reply HubClient::request(std::string url, const std::string& name, Body* body, std::string* text) {
  std::map<std::string, std::string> hub_headers;
  bool at_hub = true;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    at_hub = at_hub && origin_of(url) == origin_of(endpoint_);
    Reply reply = request_once(url, at_hub, body, text);
    reply.from_hub = at_hub;
    for (const auto& header : reply.headers) {
      if (header.first.starts_with("x-")) hub_headers.insert(header);
    }
    reply.headers.insert(hub_headers.begin(), hub_headers.end());
    if (body == nullptr && !reply.location.empty() && hub_headers.contains("x-linked-size"))
      reply.status = 200;
    if (reply.location.empty() || reply.status == 200) return reply;
    url = reply.location;
  }
  fail("{} redirects {} more than {} times", origin_of(endpoint_), name, kMaxRedirects);
}

void HubClient::check_access(const Reply& reply) const {
  if (!reply.from_hub) return;
  const std::string code = reply.header("x-error-code");
  const char* noun = kind_ == RepoKind::kModel ? "model" : "data set";
  const char* advice = token_.empty() ? "set HF_TOKEN to a token of an account that may read it"
                                      : "check that the token's account may read it";
  if (code == "GatedRepo") {
    refuse("the {} {} is gated: accept its terms at https://huggingface.co/{}, and {}", noun, name_, path_,
           advice);
  }
  // The message is printed, so control characters and the token are kept out of it.
  std::string said = reply.header("x-error-message").substr(0, kLongestReason);
  std::erase_if(said, [](unsigned char letter) { return letter < ' ' || letter > '~'; });
  if (!token_.empty() && said.find(token_) != std::string::npos) said.clear();
  if (!said.empty()) said = fmt::format(" It says: {}", said);
  if (!token_.empty() && reply.status == 401) {
    refuse(
        "the Hub does not take your token, which may have expired; run `hf auth login`, or set HF_TOKEN "
        "anew.{}",
        said);
  }
  if (!token_.empty() && reply.status == 403 && code != "RepoNotFound") {
    refuse("your token may not read {}; a fine-grained one needs the right to read gated repositories.{}",
           name_, said);
  }
  if (code == "RepoNotFound" || reply.status == 401 || reply.status == 403) {
    refuse("{} is not a folder here, and the Hub has no such {}. Check the spelling; if it is private, {}",
           name_, noun, advice);
  }
}

void HubClient::wait_or_give_up(int failures, const Reply& reply, const std::string& name) const {
  const std::string cause = reply.status == 0 ? reply.failure : fmt::format("HTTP status {}", reply.status);
  const bool transient =
      reply.status < 300 || reply.status == 408 || reply.status == 429 || reply.status >= 500;
  if (failures >= kMaxFailures || reply.permanent || !transient) {
    fail("cannot get {} of {} from {}: {}. The same command resumes the download; a local folder needs none",
         name, name_, origin_of(endpoint_), cause);
  }
  show_progress_(fmt::format("Downloading {}: {}; trying again", name, cause));
  int64_t asked = std::strtol(reply.header("retry-after").c_str(), nullptr, 10);
  // As in `"resolvers";r=0;t=40`: the seconds until the window of requests starts anew.
  const std::string limit = reply.header("ratelimit");
  if (const size_t at = limit.find(";t="); reply.status == 429 && at != std::string::npos) {
    asked = std::strtol(limit.c_str() + at + 3, nullptr, 10) + 1;
    print_message(fmt::format("The Hub limits requests, so {} waits {} seconds; HF_TOKEN raises the limit",
                              name, asked));
  }
  std::this_thread::sleep_for(std::chrono::seconds(std::clamp<int64_t>(asked, 0, kLongestWaitSeconds)) +
                              std::chrono::milliseconds(250 << failures));
}

std::optional<RemoteFile> HubClient::describe(const std::string& revision, const std::string& name,
                                              bool retry) {
  Reply reply = request(file_url(revision, name), name, nullptr);
  for (int failures = 1; reply.status != 200; ++failures) {
    check_access(reply);
    if (reply.status == 404) return std::nullopt;
    wait_or_give_up(retry ? failures : kMaxFailures, reply, name);
    reply = request(file_url(revision, name), name, nullptr);
  }
  const auto linked = [&](const std::string& hubs, const std::string& plain) {
    return reply.header(reply.headers.contains(hubs) ? hubs : plain);
  };
  RemoteFile file{name, reply.header("x-repo-commit"), linked("x-linked-etag", "etag")};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = linked("x-linked-size", "content-length");
  file.size = size.empty() ? -1 : std::strtoll(size.c_str(), nullptr, 10);
  // The commit and the tag become paths in the cache.
  const bool plain_tag = !file.etag.empty() && file.etag.size() <= 128 &&
                         std::ranges::all_of(file.etag, [](unsigned char letter) {
                           return std::isalnum(letter) != 0 || letter == '-';
                         });
  if (!is_commit(file.commit) || !plain_tag || file.size < 0) {
    fail(
        "{} does not answer as the Hub does: {} has no valid commit, ETag or size. Check HF_ENDPOINT and any "
        "proxy",
        origin_of(endpoint_), name);
  }
  return file;
}

std::optional<Json> HubClient::describe_revision(const std::string& revision) {
  const std::string url = fmt::format("{}/api/{}/revision/{}", endpoint_, path_, url_escaped(revision));
  const std::string name = "the list of files";
  for (int failures = 1;; ++failures) {
    std::string text;
    const Reply reply = request(url, name, nullptr, &text);
    if (reply.status == 200) return parse_json(text, fmt::format("{} of {}", name, name_));
    check_access(reply);
    if (reply.status == 404) return std::nullopt;
    wait_or_give_up(failures, reply, name);
  }
}

void HubClient::fill(const RemoteFile& file, const fs::path& partial) {
  if (fs::exists(partial) && std::cmp_greater(fs::file_size(partial), file.size)) fs::remove(partial);
  Body body{curl_.get(),         file,    show_progress_,
            AppendFile(partial), partial, static_cast<int64_t>(fs::file_size(partial))};
  if (const auto room = fs::space(partial).available; std::cmp_less(room, file.size - body.size)) {
    fail("{} needs {} more, but {} has room for {}; set HF_HOME to a larger disk", file.name,
         format_bytes(file.size - body.size), partial.parent_path().string(), format_bytes(room));
  }
  int failures = 0;
  for (int64_t most = body.size; body.size < file.size;) {
    const Reply reply = request(file_url(file.commit, file.name), file.name, &body);
    check_access(reply);
    failures = body.size > most ? 0 : failures + 1;
    most = std::max(most, body.size);
    if (body.size < file.size) wait_or_give_up(failures, reply, file.name);
  }
  body.output.sync();
}

void HubClient::download(const RemoteFile& file, const fs::path& partial) {
  if (file.size > kLargestDownload) {
    refuse(
        "{} of {} has {}, more than the Hub serves in a plain download; fetch it with `hf download {}`, and "
        "run again",
        file.name, name_, format_bytes(file.size), name_);
  }
  for (int attempt = 0; attempt < 2; ++attempt) {  // What an earlier download left may be damaged.
    fill(file, partial);
    show_progress_(fmt::format("Checking {}", file.name));
    if (has_checksum(file, partial)) return;
    fs::remove(partial);
  }
  fail("{} of {} arrived twice with the wrong checksum; check HF_ENDPOINT and any proxy", file.name, name_);
}

std::string download_small_file(const std::string& url, size_t max_bytes) {
  TextDownload download{"", max_bytes};
  const std::unique_ptr<void, void (*)(void*)> curl(curl_easy_init(), curl_easy_cleanup);
  set_connection_options(curl.get());
  curl_easy_setopt(curl.get(), CURLOPT_PROTOCOLS_STR, "https");
  curl_easy_setopt(curl.get(), CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl.get(), CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl.get(), CURLOPT_FAILONERROR, 1L);
  download.receive_from(curl.get());
  const CURLcode result = curl_easy_perform(curl.get());
  long status = 0;
  curl_easy_getinfo(curl.get(), CURLINFO_RESPONSE_CODE, &status);
  if (result == CURLE_WRITE_ERROR) refuse("it passes the limit of {} bytes", max_bytes);
  if (result == CURLE_HTTP_RETURNED_ERROR) refuse("the server answers with status {}", status);
  if (result != CURLE_OK) refuse("{}", curl_easy_strerror(result));
  return std::move(download.content);
}

}  // namespace braise
