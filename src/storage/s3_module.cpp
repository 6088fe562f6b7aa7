// The S3 client, on Arrow's S3 file system, and the credentials that it finds.
#include "storage/s3_module.h"

#include <arrow/buffer.h>
#include <arrow/filesystem/s3fs.h>
#include <arrow/io/interfaces.h>
#include <arrow/util/future.h>

#include <deque>
#include <mutex>
#include <stdexcept>

#include "formats/aws/credentials.h"

namespace braise {
namespace {

// Arrow uploads in parts of this size. One connection is far slower than a host's network, so several parts
// travel at once.
constexpr int64_t kPartBytes = int64_t{10} << 20;
constexpr int64_t kPartsAtOnce = 8;
// For each request, within two seconds. Longer outages are for the caller to wait out.
constexpr int64_t kRetries = 6;

void check(const arrow::Status& status) {
  if (status.ok()) return;
  const std::string& message = status.message();
  for (const char* lasting : {"ACCESS_DENIED", "NO_SUCH_BUCKET", "NO_SUCH_KEY", "INVALID_ACCESS_KEY_ID",
                              "SIGNATURE_DOES_NOT_MATCH", "Path does not exist"}) {
    if (message.find(lasting) != std::string::npos) throw std::invalid_argument(message);
  }
  if (status.IsInvalid()) throw std::invalid_argument(message);
  throw std::runtime_error(message);
}

template <typename Value>
Value take(arrow::Result<Value> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

// Runs on the main thread, which fetches inputs and checkpoints before any other thread has work. The SDK's
// SSO client does not get these certificate settings, so an SSO profile needs credential_process.
void start_sdk(const std::string& certificates) {
  if (!certificates.empty()) check(arrow::fs::Initialize({certificates, ""}));
  arrow::fs::S3GlobalOptions options = arrow::fs::S3GlobalOptions::Defaults();
  options.install_sigpipe_handler = true;
  check(arrow::fs::InitializeS3(options));
  // The SDK must be shut down before any of its static objects is destroyed, and some are made later than an
  // atexit handler could be registered. The main thread's own objects go before them all.
  struct Shutdown {
    ~Shutdown() { std::ignore = arrow::fs::EnsureS3Finalized(); }
  };
  thread_local const Shutdown shutdown;
}

std::once_flag sdk_started;

S3Object describe(const arrow::fs::FileInfo& info) {
  return {info.path(), info.size(),
          std::chrono::duration_cast<std::chrono::seconds>(info.mtime().time_since_epoch()).count()};
}

class ArrowS3 : public S3Client {
 public:
  explicit ArrowS3(const S3Connection& connection) {
    arrow::fs::S3Options options = arrow::fs::S3Options::Defaults();
    options.connect_timeout = 5;
    options.request_timeout = 30;
    options.retry_strategy = arrow::fs::S3RetryStrategy::GetAwsDefaultRetryStrategy(kRetries);
    options.allow_delayed_open = true;  // A small object then takes one request.
    options.endpoint_override = connection.endpoint;
    if (connection.endpoint.starts_with("http://")) options.scheme = "http";
    options.region = connection.endpoint.empty() ? take(arrow::fs::ResolveS3BucketRegion(connection.bucket))
                                                 : connection.region;
    files_ = take(arrow::fs::S3FileSystem::Make(options));
  }

  std::optional<S3Object> find(const std::string& path) override {
    const arrow::fs::FileInfo info = take(files_->GetFileInfo(path));
    return info.IsFile() ? std::optional(describe(info)) : std::nullopt;
  }

  std::vector<S3Object> list(const std::string& folder) override {
    arrow::fs::FileSelector selector;
    selector.base_dir = folder;
    selector.recursive = true;
    selector.allow_not_found = true;
    std::vector<S3Object> objects;
    for (const arrow::fs::FileInfo& info : take(files_->GetFileInfo(selector))) {
      if (info.IsFile()) objects.push_back(describe(info));
    }
    return objects;
  }

  void read(const S3Object& object, const Sink& sink) override {
    arrow::fs::FileInfo info(object.path, arrow::fs::FileType::File);
    info.set_size(object.bytes);
    const auto file = take(files_->OpenInputFile(info));
    std::deque<arrow::Future<std::shared_ptr<arrow::Buffer>>> parts;
    int64_t received = 0;
    for (int64_t asked = 0; asked < object.bytes || !parts.empty(); parts.pop_front()) {
      for (; asked < object.bytes && std::ssize(parts) < kPartsAtOnce; asked += kPartBytes) {
        parts.push_back(file->ReadAsync(asked, std::min(kPartBytes, object.bytes - asked)));
      }
      const auto part = take(parts.front().result());
      received += part->size();
      sink(std::string_view(*part));
    }
    if (received != object.bytes) throw std::runtime_error("the object is not of the size that was listed");
  }

  void write(const std::string& path, const Source& source) override {
    const auto stream = take(files_->OpenOutputStream(path));
    try {
      int64_t waiting = 0;
      for (std::string_view piece = source(); !piece.empty(); piece = source()) {
        check(stream->Write(piece));
        waiting += std::ssize(piece);
        if (waiting < kPartsAtOnce * kPartBytes) continue;
        check(stream->Flush());  // Arrow would queue parts without limit.
        waiting = 0;
      }
      check(stream->Close());
    } catch (...) {
      // Left open, the stream would close itself, and so publish what it has.
      std::ignore = stream->Abort();
      throw;
    }
  }

  void remove(const std::string& path) override {
    const arrow::Status status = files_->DeleteFile(path);
    if (!status.ok() && find(path)) check(status);
  }

  void remove_folder(const std::string& folder) override {
    if (take(files_->GetFileInfo(folder)).IsDirectory()) check(files_->DeleteDir(folder));
  }

 private:
  std::shared_ptr<arrow::fs::FileSystem> files_;
};

}  // namespace

S3Client* braise_open_s3(const S3Connection& connection) {
  std::call_once(sdk_started, start_sdk, connection.certificates);
  return new ArrowS3(connection);
}

void braise_find_aws_credentials(const std::string& certificates, AwsCredentials& found) {
  std::call_once(sdk_started, start_sdk, certificates);
  // It is never destroyed, since the SDK is shut down first.
  static const auto* const options = new arrow::fs::S3Options(arrow::fs::S3Options::Defaults());
  // Arrow gives one part at a time, and they may be renewed in between.
  AwsCredentials before;
  do {
    before =
        std::exchange(found, {options->GetAccessKey(), options->GetSecretKey(), options->GetSessionToken()});
  } while (before != found);
}

}  // namespace braise
