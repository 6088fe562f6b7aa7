// A thread uploads while training goes on, and waits out outages.
#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/terminal.h"
#include "formats/exports/exports.h"
#include "runs/run_folder.h"
#include "storage/bucket_checkpoints.h"
#include "storage/bucket_exports.h"
#include "storage/inputs.h"
#include "storage/mirrors.h"

namespace braise {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kLookAgain{1};
constexpr std::chrono::seconds kLongestUploadPause{15};
const std::string kFinishRecord = fs::path(kFinishFolder) / kManifestFile;
constexpr const char* kProbe = ".braise-probe";

// Objects that have the names of a run's own must be a run's, or the uploads would replace them.
void check_nothing_is_in_the_way(const BucketFolder& bucket) {
  for (const auto& [name, mark] :
       {std::pair(kMetricsFile, "\"grad_norm\""), {kFinishRecord.c_str(), "\"frozen_checksum\""}}) {
    const std::optional<S3Object> object = bucket.find(name);
    if (!object || object->bytes == 0 || bucket.read(*object).find(mark) != std::string::npos) continue;
    refuse("the run would replace {}, which Braise did not write; pick another exp_manager.checkpoint_dir",
           bucket.address(name));
  }
}

// So that a missing right shows before any training is paid for.
void check_is_writable(const BucketFolder& bucket) {
  bucket.write(kProbe, "");
  bucket.remove(kProbe);
}

class BucketMirror : public RunMirror {
 public:
  ~BucketMirror() override {
    cancelled_ = true;
    thread_ = {};
  }

  bool restore(const Job& job, const NodePlace& place, bool is_leader) override {
    thread_ = {};
    const bool is_first_call = job_.name.empty();
    job_ = job;
    place_ = place;
    bool went_back = false;
    if (!job.buckets.checkpoints.empty()) {
      bucket_.emplace(job.buckets.checkpoints);
      if (place.rank == 0) check_nothing_is_in_the_way(*bucket_);
      if (place.rank == 0) check_is_writable(*bucket_);
      if (!claim_) claim_.emplace(*bucket_, job, place);
      checkpoints_.emplace(*bucket_, *claim_, job, place);
      went_back = checkpoints_->restore();
      if (is_leader) restore_finish_record();
    }
    // After the checkpoints, which say what run this is.
    if (!job.buckets.final_export.empty() && place.rank == 0) open_final_export();
    // A requeued run no longer needs its starting point, whose owner may have pruned it by now.
    if (list_checkpoints(job.checkpoint.dir).empty()) fetch_starting_checkpoint(job_, place_);
    if (is_first_call) fetch_inputs(job);
    return went_back;
  }

  void start_over() override {
    for (const auto* bucket : {&bucket_, &final_export_}) {
      const auto is_claim = [](const auto& object) { return object.first.starts_with(kClaims); };
      if (!*bucket || std::ranges::all_of((*bucket)->list(), is_claim)) continue;
      refuse(
          "--fresh and exp_manager.resume_if_exists=false move nothing aside in a bucket, and {} holds an "
          "earlier run. Name a new address, or remove that one yourself",
          (*bucket)->address());
    }
    fetch_starting_checkpoint(job_, place_);
  }

  // Copying begins with the first save. Until then the folders may still hold an earlier run that is about to
  // be moved aside.
  void on_event(const Json& event) override {
    if ((!bucket_ && !final_export_) || (event["event"] != "checkpoint" && event["event"] != "export"))
      return;
    if (claim_) claim_->check();
    if (!thread_.joinable()) {
      stop_retrying();
      thread_ = std::jthread([this](const std::stop_token& stop) { copy_while_training(stop); });
    }
    has_new_save_ = true;
    wake_.notify_one();
  }

  void flush() override {
    if (!bucket_ && !final_export_) return;
    thread_ = {};
    stop_retrying();
    std::optional<Clock::time_point> deadline;
    for (;;) {
      if (const std::optional<bool> copied = try_to_copy(/*hurry=*/true)) {
        if (!*copied) return;
        deadline.reset();
        continue;
      }
      if (claim_) claim_->check();
      if (!deadline) deadline = Clock::now() + s3_patience();
      if (is_blocked_ || Clock::now() >= *deadline) {
        fail("{}\nWhat the bucket lacks is safe in {}. Run the same command on this machine to upload it.",
             trouble_, display_path(job_.output.run_dir));
      }
      std::this_thread::sleep_until(std::min(*deadline, Clock::now() + pause_));
    }
  }

 private:
  void open_final_export() {
    const BucketFolder& bucket = final_export_.emplace(job_.buckets.final_export);
    BucketFolder::Listing objects = bucket.list();
    objects.erase(kProbe);
    check_final_export(bucket, objects, job_);
    check_is_writable(bucket);
  }

  void restore_finish_record() const {
    const fs::path file = fs::path(job_.checkpoint.dir) / kFinishRecord;
    if (const auto object = bucket_->find(kFinishRecord); object && !fs::exists(file))
      bucket_->download(*object, file);
  }

  // After a failure it is better to look again at what is newest than to go on with the same request.
  void stop_retrying() {
    if (bucket_) bucket_->stop_retrying(cancelled_);
    if (final_export_) final_export_->stop_retrying(cancelled_);
  }

  void copy_while_training(const std::stop_token& stop) {
    std::mutex mutex;
    for (std::unique_lock lock(mutex); !stop.stop_requested();) {
      if (try_to_copy(/*hurry=*/false).value_or(false)) continue;
      has_new_save_ = false;
      wake_.wait_for(lock, stop, pause_, [this] { return has_new_save_.load(); });
    }
  }

  // Whether there was something to copy. Nothing after a failure, which is reported once for each outage.
  std::optional<bool> try_to_copy(bool hurry) {
    try {
      const bool copied = copy_next(hurry);
      if (copied && !std::exchange(trouble_, "").empty()) print_message("The bucket answers again.");
      pause_ = kLookAgain;
      return copied;
    } catch (const std::exception& error) {
      if (trouble_.empty() && !cancelled_ && !(claim_ && claim_->is_lost()))
        print_warning(
            fmt::format("{}; the local files are kept, and the upload will be tried again", error.what()));
      trouble_ = error.what();
      is_blocked_ = dynamic_cast<const LastingFailure*>(&error) != nullptr;
      pause_ = std::min(2 * pause_, kLongestUploadPause);
      return std::nullopt;
    }
  }

  // Copies one checkpoint and one export, so that frequent checkpoints do not hold exports back.
  bool copy_next(bool hurry) {
    const bool sent_checkpoint = checkpoints_ && checkpoints_->upload_next(hurry);
    if (place_.rank != 0) return sent_checkpoint;
    if (copy_next_export() || sent_checkpoint) return true;
    if (!hurry || !bucket_) return false;
    claim_->confirm(*bucket_);
    // The record of a finish goes last: a new host that finds it trains and exports nothing.
    for (const auto& [folder, name] :
         {std::pair(job_.output.run_dir, kMetricsFile), {job_.checkpoint.dir, kFinishRecord.c_str()}}) {
      if (fs::exists(fs::path(folder) / name)) bucket_->upload(fs::path(folder) / name, name);
    }
    return false;
  }

  bool copy_next_export() {
    if (final_export_ && copy_export(*final_export_, "", job_.checkpoint.final_export_dir)) return true;
    if (!bucket_) return false;
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(export_path(job_, -1).parent_path(), absent)) {
      const bool is_published = entry.path().filename().string().starts_with(kExportPrefix);
      if (is_published && copy_export(*bucket_, checkpoint_name(entry) + "/", entry)) return true;
    }
    return false;
  }

  bool copy_export(const BucketFolder& bucket, const std::string& prefix, const fs::path& folder) {
    std::error_code absent;
    const fs::file_time_type written = fs::last_write_time(folder, absent);
    if (absent || !holds_a_model(folder) || (exported_.contains(folder) && exported_.at(folder) == written))
      return false;
    if (claim_) claim_->confirm(*bucket_);
    upload_export(bucket, prefix, folder, job_);
    exported_[folder] = written;
    return true;
  }

  Job job_;
  NodePlace place_;
  std::optional<BucketFolder> bucket_;
  std::optional<BucketFolder> final_export_;
  std::optional<BucketClaim> claim_;

  // These belong to the thread while it runs.
  std::optional<BucketCheckpoints> checkpoints_;
  std::map<fs::path, fs::file_time_type> exported_;
  std::string trouble_;
  bool is_blocked_ = false;  // By an object that is not ours, which no wait will mend.
  std::chrono::seconds pause_ = kLookAgain;

  std::jthread thread_;  // Replacing it stops the thread, and waits for it.
  std::condition_variable_any wake_;
  std::atomic<bool> has_new_save_ = false;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace

std::shared_ptr<RunMirror> make_bucket_mirror() {
  return std::make_shared<BucketMirror>();
}

}  // namespace braise
