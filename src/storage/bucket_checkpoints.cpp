// Restoring, uploading and pruning. Nodes agree through receipts in the bucket, not through messages.
#include "storage/bucket_checkpoints.h"

#include <algorithm>

#include "base/error.h"
#include "base/folders.h"
#include "base/hash.h"
#include "base/terminal.h"
#include "formats/exports/exports.h"
#include "formats/exports/outcome.h"
#include "formats/starting_point.h"
#include "job/resume.h"
#include "job/save_policy.h"

namespace braise {
namespace {

// Here each node says which step it has begun, and which files it has sent.
constexpr const char* kReceipts = ".uploads";
constexpr std::chrono::seconds kWaitForOthers{60};

// A hash that tells two saves of one step apart.
std::string identity(const Manifest& manifest) {
  Hasher hasher;
  for (const auto& [rank, file] : manifest.files) hasher.update_field(file.checksum);
  return hasher.hex();
}

// Whether this node uploads and downloads a rank's file. In the layout that wrote the checkpoint, that is the
// node of the rank.
bool is_share_of(const NodePlace& place, int64_t rank, const Manifest& manifest) {
  return rank / manifest.job.parallel.devices % place.count == place.rank;
}

std::optional<Manifest> readable_manifest(const fs::path& checkpoint) {
  return unless_refused([&] { return read_manifest(checkpoint); });
}

// Empty if there is none.
std::string damage_in(const fs::path& path, const SliceFile& expected) {
  return refusal_of([&] { SliceReader(path, expected).verify_all(); });
}

// Other nodes on this disk check their own shares.
bool is_usable_here(const fs::path& checkpoint, const NodePlace& place) {
  const std::optional<Manifest> manifest = readable_manifest(checkpoint);
  return manifest && std::ranges::all_of(manifest->files, [&](const auto& file) {
           const fs::path path = checkpoint / slice_file_name(file.first);
           return is_share_of(place, file.first, *manifest) ? damage_in(path, file.second).empty()
                                                            : fs::exists(path);
         });
}

// Nothing if it is absent. Another node may remove it at any moment.
std::optional<std::string> read_manifest_object(const BucketFolder& bucket, const std::string& name) {
  const std::string key = fs::path(name) / kManifestFile;
  const std::optional<S3Object> object = bucket.find(key);
  if (!object) return std::nullopt;
  try {
    return bucket.read(*object);
  } catch (const InputError&) {
    if (bucket.find(key)) throw;
    return std::nullopt;
  }
}

// Returns what is wrong with the stored checkpoint, or "".
std::string fetch_share(const BucketFolder& bucket, const std::string& name, const fs::path& folder,
                        const NodePlace& place) {
  const std::optional<std::string> text = read_manifest_object(bucket, name);
  if (!text) return fmt::format("{} has no {}", bucket.address(name), kManifestFile);
  const BucketFolder::Listing objects = bucket.list(name);
  Manifest manifest;
  if (std::string damage = refusal_of([&] { manifest = parse_manifest(*text, bucket.address(name)); });
      !damage.empty())
    return damage;
  for (const auto& [rank, expected] : manifest.files) {
    const std::string file = slice_file_name(rank);
    if (!objects.contains(file)) return fmt::format("{} lacks {}", bucket.address(name), file);
  }
  // Files of another save of this step would pass for other nodes' shares.
  if (const auto local = readable_manifest(folder); local && identity(*local) != identity(manifest)) {
    std::error_code removed_by_another_node;
    for (const fs::path& file : own_checkpoint_files(folder).unchanged)
      fs::remove(folder / file, removed_by_another_node);
  }
  for (const auto& [rank, expected] : manifest.files) {
    const std::string file = slice_file_name(rank);
    if (!is_share_of(place, rank, manifest) || damage_in(folder / file, expected).empty()) continue;
    bucket.download(objects.at(file), folder / file);
    if (damage_in(folder / file, expected).empty()) continue;
    fs::remove(folder / file);  // Other nodes on this disk would take it for whole.
    return fmt::format("{} does not match its checksums",
                       bucket.address(name.empty() ? file : fmt::format("{}/{}", name, file)));
  }
  write_file(manifest_path(folder), *text);
  return "";
}

// Fills `folder` with hard links to the files of a checkpoint, so that the engine may prune it during the
// upload. False if the pruning came first. `changes` removes the folder again.
bool pin_files(const fs::path& checkpoint, const fs::path& folder, Changes& changes) {
  fs::remove_all(folder);
  fs::create_directories(folder);
  changes.on_undo([folder] {
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  });
  for (const auto& entry : folder_entries(checkpoint)) {
    const fs::path link = folder / entry.path().filename();
    std::error_code unlinked;
    fs::create_hard_link(entry, link, unlinked);
    // Some network file systems have no hard links.
    if (unlinked && fs::exists(entry)) fs::copy_file(entry, link);
  }
  return fs::exists(manifest_path(checkpoint));
}

int64_t step_of(const fs::path& checkpoint) {
  return checkpoint_step(checkpoint).value_or(-1);
}

std::string receipts_of(const fs::path& checkpoint) {
  return fmt::format("{}/{}", kReceipts, checkpoint.filename().string());
}

}  // namespace

std::string checkpoint_name(const fs::path& checkpoint) {
  return checkpoint.parent_path().filename() / checkpoint.filename();
}

void fetch_starting_checkpoint(const Job& job, const NodePlace& place) {
  const auto source = job.buckets.inputs.find(job.checkpoint.resume_from);
  if (source == job.buckets.inputs.end()) return;
  const std::string damage = fetch_share(BucketFolder(source->second), "", source->first, place);
  if (!damage.empty()) {
    refuse("exp_manager.resume_from_checkpoint cannot be used: {}. Name a whole checkpoint, such as {}",
           damage, "s3://bucket/checkpoints/sharded/step_10");
  }
}

// As they would be named on this disk, newest first.
std::vector<fs::path> BucketCheckpoints::list_whole() const {
  std::vector<fs::path> whole;
  for (const std::string kind : kCheckpointFolders) {
    const BucketFolder::Listing objects = bucket_.list(kind);
    for (const auto& [name, object] : objects) {
      const fs::path folder = fs::path(name).parent_path();
      if (name != (folder.filename() / kManifestFile).string() || !checkpoint_step(folder)) continue;
      // Another program's folder may have a manifest too.
      if (objects.contains(folder / "rank_0.safetensors") || read_stored_manifest(kind / folder))
        whole.push_back(job_.checkpoint.dir / (kind / folder));
    }
  }
  std::ranges::sort(whole, std::greater(), step_of);
  return whole;
}

std::optional<Manifest> BucketCheckpoints::read_stored_manifest(const std::string& name) const {
  const std::optional<std::string> text = read_manifest_object(bucket_, name);
  if (!text) return std::nullopt;
  return unless_refused([&] { return parse_manifest(*text, bucket_.address(name)); });
}

void BucketCheckpoints::check_is_ours(const Manifest& stored) const {
  bool is_ours = stored.job.name == job_.name;
  for (const fs::path& checkpoint : inherited_) {
    if (const auto local = readable_manifest(checkpoint))
      is_ours = is_ours && changes_that_forbid_resume(stored.job, local->job).empty() &&
                (stored.job.id.empty() || local->job.id.empty() || stored.job.id == local->job.id);
  }
  if (is_ours) return;
  refuse(
      "{} holds the checkpoints of another run, named {}. Pick another exp_manager.checkpoint_dir; to start "
      "from one of them, also set exp_manager.resume_from_checkpoint",
      bucket_.address(), stored.job.name);
}

void BucketCheckpoints::restore_metrics(bool replace) const {
  const fs::path file = fs::path(job_.output.run_dir) / kMetricsFile;
  if (place_.rank != 0 || (!replace && fs::exists(file))) return;
  const std::optional<S3Object> object = bucket_.find(kMetricsFile);
  if (!object) return;
  try {
    bucket_.download(*object, file);
  } catch (const std::runtime_error&) {
    // A job that has lost the address may wake and end its one upload of them. Either version will do, since
    // the engine drops the lines past its step.
    const std::optional<S3Object> later = bucket_.find(kMetricsFile);
    if (!later || later == object) throw;
    bucket_.download(*later, file);
  }
}

// Another host has trained on since this one exported. That export must not pass for the run's last, nor
// replace the last in the bucket.
void BucketCheckpoints::disown_last_export() const {
  if (place_.rank != 0) return;
  for (const char* name : {kModelLink, kAdapterLink}) {
    const fs::path link = fs::path(job_.output.run_dir) / name;
    if (fs::is_symlink(link)) fs::remove(link);
  }
  const fs::path folder = job_.checkpoint.final_export_dir;
  if (job_.buckets.final_export.empty()) return;
  remove_own_files(folder, own_export_files(folder, export_owner(folder).value_or("")));
  if (holds_a_model(folder)) fs::rename(folder, path_for_kept_files(folder));
}

// Without its manifest, no node resumes from the checkpoint and pruning does not count it. A copy of the
// manifest stays, since nothing could be rescued without one.
void BucketCheckpoints::set_aside(const std::string& name) const {
  const std::optional<std::string> manifest = read_manifest_object(bucket_, name);
  if (!manifest) return;
  bucket_.write(name + "/damaged-" + kManifestFile, *manifest);
  bucket_.remove(name + "/" + kManifestFile);
}

bool BucketCheckpoints::restore() {
  const std::vector<fs::path> local = list_checkpoints(job_.checkpoint.dir);
  inherited_ = {local.begin(), local.end()};
  bool is_on_disk = false;
  const auto fetch = [&](const fs::path& checkpoint) {
    const std::string name = checkpoint_name(checkpoint);
    if (const auto stored = read_stored_manifest(name)) check_is_ours(*stored);
    is_on_disk = std::ranges::any_of(local, [&](const fs::path& own) {
      return step_of(own) >= step_of(checkpoint) && is_usable_here(own, place_);
    });
    std::string damage = is_on_disk ? "" : fetch_share(bucket_, name, checkpoint, place_);
    // With several nodes, another may be downloading to the same folder. The engine then sets it aside.
    if (!damage.empty() && place_.count == 1 && !fs::exists(manifest_path(checkpoint)))
      remove_own_files(checkpoint, own_checkpoint_files(checkpoint));
    return damage;
  };
  const CheckpointChoice choice =
      choose_checkpoint({.where = bucket_.address(),
                         .newest_first = list_whole(),
                         .find_damage = fetch,
                         .may_start_over = [&] { return !local.empty(); },
                         .remedy = "Restore one, or pick another exp_manager.checkpoint_dir"});
  if (choice.folder.empty()) return false;
  if (!is_on_disk) print_message(fmt::format("Fetched {}", bucket_.address(checkpoint_name(choice.folder))));
  // The run may end by exporting its best step. The engine says so if that cannot be had.
  if (const auto newest = read_stored_manifest(checkpoint_name(choice.folder))) {
    const fs::path best = checkpoint_path(job_, steps_by_merit(newest->progress, job_.checkpoint).front());
    if (best != choice.folder && !is_usable_here(best, place_) && std::ranges::count(list_whole(), best) > 0)
      fetch_share(bucket_, checkpoint_name(best), best, place_);
  }
  if (!local.empty() && step_of(local.front()) < step_of(choice.folder)) disown_last_export();
  restore_metrics(/*replace=*/!is_on_disk);
  for (const auto& [folder, cause] : choice.skipped) {
    print_warning(choice.warning(cause));
    set_aside(checkpoint_name(folder));
  }
  return !choice.skipped.empty();
}

// Newest first.
std::vector<fs::path> BucketCheckpoints::list_unsent() const {
  std::vector<fs::path> unsent = list_checkpoints(job_.checkpoint.dir);
  std::erase_if(unsent, [&](const fs::path& checkpoint) {
    std::error_code pruned;
    const fs::file_time_type saved = fs::last_write_time(manifest_path(checkpoint), pruned);
    return pruned || (sent_.contains(checkpoint) && sent_.at(checkpoint) == saved);
  });
  return unsent;
}

std::optional<fs::path> BucketCheckpoints::choose(const std::vector<fs::path>& unsent, bool hurry) const {
  if (hurry || place_.count == 1) return unsent.front();
  std::set<int64_t> begun;
  for (const auto& [name, object] : bucket_.list(kReceipts))
    begun.insert(step_of(fs::path(name).parent_path()));
  for (const fs::path& checkpoint : unsent) {
    if (begun.contains(step_of(checkpoint))) return checkpoint;
  }
  // Receipts are removed once a checkpoint is whole. A node that has begun a later one has skipped ours.
  const bool is_ahead = unfinished_ && Clock::now() < unfinished_->deadline && !begun.empty() &&
                        *begun.rbegin() == step_of(unfinished_->checkpoint);
  return is_ahead ? std::nullopt : std::optional(unsent.front());
}

bool BucketCheckpoints::upload_next(bool hurry) {
  const std::vector<fs::path> unsent = list_unsent();
  const std::optional<fs::path> checkpoint = unsent.empty() ? std::nullopt : choose(unsent, hurry);
  if (!checkpoint) return false;
  const Clock::time_point began = Clock::now();
  std::error_code pruned;
  const fs::file_time_type saved = fs::last_write_time(manifest_path(*checkpoint), pruned);
  const fs::path pinned = fs::path(job_.checkpoint.dir) / fmt::format(".uploading-{}", place_.rank);
  Changes pinning;
  if (!pin_files(*checkpoint, pinned, pinning)) return true;
  if (upload(pinned, *checkpoint)) {
    unfinished_.reset();
  } else {
    unfinished_ = {*checkpoint, Clock::now() + kWaitForOthers + 2 * (Clock::now() - began)};
  }
  sent_[*checkpoint] = saved;
  std::erase_if(sent_, [](const auto& entry) { return !fs::exists(entry.first); });
  return true;
}

// False if the checkpoint now waits for other nodes.
bool BucketCheckpoints::upload(const fs::path& pinned, const fs::path& checkpoint) const {
  const std::optional<Manifest> manifest = readable_manifest(pinned);
  if (!manifest) return true;  // The engine reports the damage if it ever needs this checkpoint.
  const std::string name = checkpoint_name(checkpoint);
  const std::string mark = identity(*manifest) + ".";
  const std::string receipts = receipts_of(checkpoint);
  const auto is_stored = [&] {
    const std::optional<Manifest> stored = read_stored_manifest(name);
    return stored && identity(*stored) + "." == mark;
  };
  claim_.confirm(bucket_);
  if (is_stored()) {
    if (place_.rank == 0) prune(step_of(checkpoint));  // A launch may have ended between the two.
    return true;
  }

  check_is_free(checkpoint);
  bucket_.write(fmt::format("{}/{}begun", receipts, mark), "");
  // Another save of this step stops counting before any of its files is replaced.
  if (bucket_.find(name + "/" + kManifestFile) && !is_stored()) bucket_.remove(name + "/" + kManifestFile);
  const BucketFolder::Listing earlier = bucket_.list(receipts);
  for (const auto& [receipt, object] : earlier) {
    if (!receipt.starts_with(mark)) bucket_.remove(fmt::format("{}/{}", receipts, receipt));
  }
  const fs::path metrics = fs::path(job_.output.run_dir) / kMetricsFile;
  if (place_.rank == 0 && fs::exists(metrics)) bucket_.upload(metrics, kMetricsFile);

  for (const auto& [rank, expected] : manifest->files) {
    const std::string file = slice_file_name(rank);
    const bool is_ours = is_share_of(place_, rank, *manifest) ||
                         (inherited_.contains(checkpoint) && manifest->job.parallel.nodes != place_.count);
    if (!is_ours || !fs::exists(pinned / file) || earlier.contains(mark + file)) continue;
    // It would push a good checkpoint out of the bucket.
    if (!damage_in(pinned / file, expected).empty()) {
      print_warning(fmt::format("{} is damaged, so it is not uploaded", (checkpoint / file).string()));
      return true;
    }
    bucket_.upload(pinned / file, fmt::format("{}/{}", name, file));
    bucket_.write(fmt::format("{}/{}{}", receipts, mark, file), "");
  }

  claim_.confirm(bucket_);
  // Each node looks after writing its own receipts, so the last to finish sees them all.
  const BucketFolder::Listing now = bucket_.list(receipts);
  if (!std::ranges::all_of(manifest->files, [&](const auto& file) {
        return now.contains(mark + slice_file_name(file.first));
      })) {
    if (!is_stored()) return false;
  } else {
    bucket_.upload(manifest_path(pinned), name + "/" + kManifestFile);
    print_message(fmt::format("Uploaded {}", bucket_.address(name)));
  }
  prune(step_of(checkpoint));
  return true;
}

// Every upload leaves a receipt first and a manifest last, so objects with neither are not a run's.
void BucketCheckpoints::check_is_free(const fs::path& checkpoint) const {
  const std::string name = checkpoint_name(checkpoint);
  const BucketFolder::Listing objects = bucket_.list(name);
  const auto in_the_way =
      std::ranges::find_if(objects, [](const auto& object) { return is_checkpoint_file(object.first); });
  if (in_the_way == objects.end() || objects.contains(std::string("damaged-") + kManifestFile) ||
      !bucket_.list(receipts_of(checkpoint)).empty() || read_stored_manifest(name))
    return;
  throw LastingFailure(
      fmt::format("the checkpoint would replace {}, which this run did not write; move that away",
                  bucket_.address(name + "/" + in_the_way->first)));
}

void BucketCheckpoints::remove(const fs::path& checkpoint) const {
  const std::string name = checkpoint_name(checkpoint);
  const BucketFolder::Listing objects = bucket_.list(name);
  bucket_.remove(name + "/" + kManifestFile);
  if (std::ranges::all_of(objects, [](const auto& object) { return is_checkpoint_file(object.first); })) {
    bucket_.remove_folder(name);
  } else {
    for (const auto& [file, object] : objects) {
      if (is_checkpoint_file(file)) bucket_.remove(fs::path(name) / file);
    }
  }
  bucket_.remove_folder(receipts_of(checkpoint));
}

void BucketCheckpoints::prune(int64_t whole_step) const {
  // What is still on this disk stays: the engine has kept it, and its upload may be under way.
  const auto may_go = [&](const fs::path& checkpoint) {
    return step_of(checkpoint) < whole_step && own_checkpoint_files(checkpoint).unchanged.empty();
  };
  const CheckpointSpec& policy = job_.checkpoint;
  // Steps past this disk's newest are left from an attempt that the run has gone back from.
  const std::vector<fs::path> local = list_checkpoints(policy.dir);
  const int64_t newest = std::max(whole_step, local.empty() ? 0 : step_of(local.front()));
  std::vector<RankedCheckpoint> saved;
  for (const fs::path& checkpoint : list_whole()) {
    if (step_of(checkpoint) > newest) continue;
    Manifest manifest{.progress = {.step = step_of(checkpoint)}};
    if (policy.monitor != Monitor::kStep && policy.keep > 0)
      manifest = read_stored_manifest(checkpoint_name(checkpoint)).value_or(manifest);
    saved.push_back({step_of(checkpoint), monitored_value(manifest, policy.monitor)});
  }
  std::set<int64_t> dropped;
  for (const int64_t step : checkpoints_to_remove(saved, policy)) dropped.insert(step);
  for (const auto& [name, object] : bucket_.list(kReceipts)) {
    const int64_t step = step_of(fs::path(name).parent_path());
    if (step >= 0 && std::ranges::count(saved, step, &RankedCheckpoint::step) == 0)
      dropped.insert(step);  // Abandoned.
  }
  for (const int64_t step : dropped) {
    const fs::path checkpoint = checkpoint_path(job_, step);
    const std::string address = bucket_.address(checkpoint_name(checkpoint));
    const bool is_named =
        std::ranges::any_of(job_.buckets.inputs, [&](const auto& input) { return input.second == address; });
    if (may_go(checkpoint) && !is_named) remove(checkpoint);
  }
  bucket_.remove_folder(receipts_of(checkpoint_path(job_, whole_step)));
}

}  // namespace braise
