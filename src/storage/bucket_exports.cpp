// The upload record, and the order of uploads that keeps a partial export from looking whole.
#include "storage/bucket_exports.h"

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/terminal.h"
#include "formats/exports/exports.h"
#include "formats/run_names.h"
#include "runs/earlier_run.h"

namespace braise {
namespace {

constexpr int kRecordVersion = 2;

Json read_record(const BucketFolder& bucket, const BucketFolder::Listing& objects) {
  const Json record = objects.contains(kUploadRecord)
                          ? Json::parse(bucket.read(objects.at(kUploadRecord)), nullptr, false)
                          : Json();
  return record.is_object() ? record : Json::object();
}

Json stamp_of(const S3Object& object) {
  return {object.bytes, object.modified_seconds};
}

// Version 1 has only the run's name, so it counts for a run that has something stored.
bool is_own(const Json& record, const Job& job) {
  const std::string identity = stored_identity(job);
  if (record.contains("identity")) return record["identity"] == identity;
  return record.value("run", Json()) == job.name && !identity.empty() && identity != job.submission;
}

// An upload that was cut short has no stamps yet.
bool may_replace(const Json& own_record, const std::string& name, const S3Object& object) {
  const Json stamps = own_record.value("stamps", Json::object());
  return std::ranges::count(own_record.value("files", Json::array()), Json(name)) > 0 &&
         (!stamps.contains(name) || stamps[name] == stamp_of(object));
}

// A card that the user wrote or edited stays, and ours gives way.
bool is_card(const fs::path& file) {
  return file.filename() == kModelCard;
}

// No reader takes a folder for a model or an adapter until these are there.
bool completes_an_export(const fs::path& file) {
  return file.filename() == "config.json" || file.filename() == "adapter_config.json";
}

// In the order of uploading. What the user has added on the disk is no part of it.
std::vector<std::string> files_of_export(const fs::path& folder) {
  const std::optional<std::string> owner = export_owner(folder);
  OwnFiles own = owner ? own_export_files(folder, *owner) : OwnFiles{list_files(folder)};
  own.unchanged.merge(own.changed);
  std::erase_if(own.unchanged, [&](const fs::path& file) {
    return file == kExportRecord || fs::is_directory(folder / file);
  });
  std::vector<std::string> files(own.unchanged.begin(), own.unchanged.end());
  std::ranges::sort(files, {}, [](const std::string& file) {
    return std::tuple(completes_an_export(file), file.find('/') == std::string::npos, file);
  });
  return files;
}

}  // namespace

void check_final_export(const BucketFolder& bucket, const BucketFolder::Listing& objects, const Job& job) {
  const Json record = read_record(bucket, objects);
  const char* key = "exp_manager.export_full_model.final_export_dir";
  if (!objects.empty() && !is_own(record, job)) {
    refuse("{} is {}, which holds objects that this run did not write; name a new or empty address", key,
           bucket.address());
  }
  for (const std::string& file : record.value("files", std::vector<std::string>())) {
    if (!objects.contains(file) || is_card(file) || may_replace(record, file, objects.at(file))) continue;
    refuse(
        "{} has changed since this run uploaded it, and the next export would replace it; move it, or name a "
        "new address in {}",
        bucket.address(file), key);
  }
}

void upload_export(const BucketFolder& bucket, const std::string& prefix, const fs::path& folder,
                   const Job& job) {
  std::vector<std::string> files = files_of_export(folder);
  Hasher stamp;
  for (const std::string& file : files) {
    stamp.update_field(
        fmt::format("{} {}", file, fs::last_write_time(folder / file).time_since_epoch().count()));
  }
  const std::string name = prefix.substr(0, prefix.size() - 1);
  const BucketFolder::Listing objects = bucket.list(name);
  const Json stored = read_record(bucket, objects);
  const bool is_ours = is_own(stored, job);
  const bool is_same = is_ours && stored.value("stamp", Json()) == stamp.hex();
  if (is_same && std::ranges::all_of(files, [&](const auto& file) { return objects.contains(file); })) return;

  std::vector<std::string> in_the_way = stored.value("files", std::vector<std::string>());
  in_the_way.insert(in_the_way.end(), files.begin(), files.end());
  const auto is_users_card = [&](const std::string& file) {
    return is_card(file) && objects.contains(file) &&
           !(is_ours && may_replace(stored, file, objects.at(file)));
  };
  std::erase_if(files, is_users_card);
  std::erase_if(in_the_way,
                [&](const std::string& file) { return !objects.contains(file) || is_users_card(file); });
  for (const std::string& file : in_the_way) {
    if (is_ours && may_replace(stored, file, objects.at(file))) continue;
    throw LastingFailure(
        fmt::format("the export would replace {}, which this run did not write or which has changed since; "
                    "move that away",
                    bucket.address(prefix + file)));
  }
  Json record = {{"version", kRecordVersion},
                 {"identity", stored_identity(job)},
                 {"stamp", stamp.hex()},
                 {"files", files}};
  // Once the earlier export's files are gone, any object that is there is a finished part of this one.
  if (!is_same) {
    std::ranges::stable_partition(in_the_way, completes_an_export);
    for (const std::string& file : in_the_way) bucket.remove(prefix + file);
  }
  bucket.write(prefix + kUploadRecord, json_text(record));
  for (const std::string& file : files) {
    const bool is_there = is_same && objects.contains(file) &&
                          std::cmp_equal(objects.at(file).bytes, fs::file_size(folder / file));
    if (!is_there) bucket.upload(folder / file, prefix + file);
  }
  for (const auto& [file, object] : bucket.list(name)) {
    if (std::ranges::count(files, file) > 0) record["stamps"][file] = stamp_of(object);
  }
  bucket.write(prefix + kUploadRecord, json_text(record));
  print_message(fmt::format("Uploaded {}", bucket.address(name)));
}

}  // namespace braise
