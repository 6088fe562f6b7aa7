// A record holds a hash of each small file, and the size and time of each large one.
#include "formats/exports/exports.h"

#include "base/error.h"
#include "base/folders.h"
#include "base/hash.h"
#include "base/json.h"
#include "formats/run_names.h"

namespace braise {
namespace {

constexpr int kRecordVersion = 2;
// Reading a large model again would keep every rank waiting, so larger files are known by size and time.
constexpr uintmax_t kLargestHashedFile = uintmax_t{64} << 20;

std::string stamp_of(const fs::path& file) {
  if (!fs::is_regular_file(fs::symlink_status(file))) return "";
  const uintmax_t size = fs::file_size(file);
  if (size <= kLargestHashedFile) return hash_hex(MappedFile(file).bytes());
  return fmt::format("{} {}", size, fs::last_write_time(file).time_since_epoch().count());
}

// An empty object unless it is whole.
Json read_record(const fs::path& folder) {
  const Json record = unless_refused([&] { return read_json(folder / kExportRecord); }).value_or(Json());
  const bool is_whole = record.is_object() && record.value("source", Json()).is_string() &&
                        record.value("version", Json()) <= kRecordVersion;
  return is_whole ? record : Json::object();
}

}  // namespace

void write_export_record(const fs::path& folder, const std::string& owner) {
  Json stamps = Json::object();
  for (const fs::path& file : list_files(folder)) {
    if (file != kExportRecord) stamps[file.string()] = stamp_of(folder / file);
  }
  write_json(folder / kExportRecord, {{"version", kRecordVersion}, {"source", owner}, {"stamps", stamps}});
}

std::optional<std::string> export_owner(const fs::path& folder) {
  const Json record = read_record(folder);
  return record.empty() ? std::nullopt : std::optional(record["source"].get<std::string>());
}

bool holds_a_model(const fs::path& folder) {
  std::error_code unreadable;
  return fs::exists(folder / "config.json", unreadable) ||
         fs::exists(folder / "adapter_config.json", unreadable);
}

OwnFiles own_export_files(const fs::path& folder, const std::string& owner) {
  const Json record = read_record(folder);
  if (record.value("source", Json()) != owner) return {};
  const Json stamps = record.value("stamps", Json::object());
  // Version 1 lists only names. Its files were written before it was.
  const Json names = record.value("files", Json::array());
  OwnFiles own{.unchanged = {kExportRecord}};
  for (const fs::path& file : list_files(folder)) {
    if (stamps.contains(file.string())) {
      (stamps[file.string()] == stamp_of(folder / file) ? own.unchanged : own.changed).insert(file);
    } else if (std::ranges::count(names, Json(file.string())) > 0) {
      const bool is_older = fs::last_write_time(folder / file) <= fs::last_write_time(folder / kExportRecord);
      (is_older ? own.unchanged : own.changed).insert(file);
    }
  }
  return own;
}

std::optional<fs::path> replace_export(const fs::path& folder, const std::string& owner,
                                       AtomicDirectory& next) {
  OwnFiles own = own_export_files(folder, owner);
  if (own.unchanged.empty() && holds_a_model(folder)) {
    own.changed = list_files(folder);
    return replace_own_files(folder, own, next);
  }
  // A card that the user wrote or edited stays, and ours gives way.
  for (const fs::path& file : list_files(next.staging())) {
    if (file.filename() != kModelCard || own.unchanged.contains(file) || !is_present(folder / file)) continue;
    own.changed.erase(file);
    fs::remove(next.staging() / file);
    write_export_record(next.staging(), owner);
  }
  return replace_own_files(folder, own, next);
}

}  // namespace braise
