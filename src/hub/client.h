// HTTP requests to the Hugging Face Hub.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/files.h"
#include "base/json.h"
#include "base/terminal.h"

namespace braise {

struct RemoteFile {
  std::string name;
  std::string commit;  // 40 hex digits.
  std::string etag;    // Safe as a file name. The content's SHA-256, or for a small file its Git hash.
  int64_t size = 0;
};

enum class RepoKind { kModel, kDataSet };

// Talks to the Hub about one model or data set. Refuses one that is missing, private or gated.
class HubClient {
 public:
  HubClient(RepoKind kind, const std::string& name, std::string token, ShowProgress show_progress);

  // Nothing if the model has no such file.
  std::optional<RemoteFile> describe(const std::string& revision, const std::string& name, bool retry = true);

  // What the Hub's API says of a data set's revision: its `sha`, `siblings` and `cardData`. Nothing if there
  // is no such revision.
  std::optional<Json> describe_revision(const std::string& revision);

  // Continues what `partial` holds, and returns once it is whole, checked and synced.
  void download(const RemoteFile& file, const fs::path& partial);

 private:
  struct Reply;
  struct Body;

  std::string file_url(const std::string& revision, const std::string& name) const;
  // Without a `body` or a `text` to fill, these ask only for the headers.
  Reply request(std::string url, const std::string& name, Body* body, std::string* text = nullptr);
  Reply request_once(const std::string& url, bool with_token, Body* body, std::string* text);
  void check_access(const Reply& reply) const;
  void wait_or_give_up(int failures, const Reply& reply, const std::string& name) const;
  void fill(const RemoteFile& file, const fs::path& partial);

  RepoKind kind_;
  std::string name_;
  std::string path_;  // In addresses: the name, after "datasets/" for a data set.
  std::string token_;
  std::string endpoint_;
  ShowProgress show_progress_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// The content at an https address. Refuses if there is none, or more than `max_bytes`.
std::string download_small_file(const std::string& url, size_t max_bytes);

// The protocols, time limits and certificates of any request, for a libcurl handle.
void set_connection_options(void* curl);

bool is_commit(std::string_view text);

}  // namespace braise
