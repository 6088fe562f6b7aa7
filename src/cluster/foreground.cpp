// Runs the launch script as a child, finds its process again, and defines cluster=local.
#include "cluster/foreground.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "base/strings.h"
#include "base/system/host.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "cluster/client.h"
#include "cluster/node_scripts.h"
#include "cluster/records.h"
#include "cluster/shared_folder.h"
#include "formats/run_names.h"
#include "hydra/config_value.h"

namespace braise {
namespace {

constexpr const char* kLogFile = "log.out";

// When the process started, which tells it from a later one with its number. "" if it has ended.
std::string start_time(int64_t process) {
  constexpr size_t kStartField = 19;  // Counted from the state, which follows the name.
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", process)), line, '\0');
  const size_t name_end = line.rfind(") ");
  if (name_end == std::string::npos) return "";
  const std::vector<std::string> fields = split(line.substr(name_end + 2), ' ');
  return fields.size() <= kStartField || fields[0] == "Z" ? "" : fields[kStartField];
}

Receipt this_process() {
  return {"", {{"host", host_name()}, {"process", ::getpid()}, {"started", start_time(::getpid())}}};
}

bool is_on_this_host(const SubmissionRecord& record) {
  return record.receipt.handle.at("host") == host_name();
}

bool is_alive(const SubmissionRecord& record) {
  return start_time(record.receipt.handle.at("process")) ==
         record.receipt.handle.at("started").get<std::string>();
}

// The record may have changed since it was read.
SubmissionRecord latest(const SubmissionRecord& record) {
  const std::vector<SubmissionRecord> records = list_records();
  const auto found = std::ranges::find(records, record.id, &SubmissionRecord::id);
  return found == records.end() ? record : *found;
}

// Rank 0's, oldest first.
std::vector<fs::path> engine_logs(const fs::path& run_dir) {
  std::vector<fs::path> logs;
  for (const auto& entry : folder_entries(run_dir / kLogFolder)) {
    if (entry.path().extension() == ".log" && !entry.path().stem().has_extension())
      logs.push_back(entry.path());
  }
  std::ranges::sort(logs, {}, [](const fs::path& log) { return log.stem(); });
  return logs;
}

std::string newest_log(const fs::path& run_dir) {
  const std::vector<fs::path> logs = engine_logs(run_dir);
  return logs.empty() ? "" : logs.back().stem();
}

std::vector<fs::path> logs_of(const SubmissionRecord& record) {
  if (!record.folder.empty()) return {fs::path(record.folder) / kLogFile};
  std::vector<fs::path> logs = engine_logs(record.run_dir);
  const Json& handle = record.receipt.handle;
  std::erase_if(logs, [&](const fs::path& log) {
    const std::string stamp = log.stem();
    return stamp <= handle.value("log_before", "") || stamp > handle.value("last_log", stamp);
  });
  return logs;
}

class LocalBackend : public ForegroundBackend {
 public:
  void check(Submission& /*submission*/, Problems& /*problems*/,
             std::vector<std::string>& /*warnings*/) const override {}

  std::vector<SubmissionFile> render(const Submission& submission) const override {
    return {{kLaunchScript,
             script_head(submission, "Runs the job on this machine.") +
                 "export NODE_RANK=0 NNODES=1 MASTER_ADDR=127.0.0.1\n" + hand_over_lines(submission),
             true}};
  }

  std::vector<Finding> diagnose(const ClusterSpec& /*cluster*/) const override { return {}; }
};

}  // namespace

Receipt ForegroundBackend::submit(const Submission& /*submission*/, const SecretValues& /*secrets*/) const {
  return this_process();
}

std::optional<SubmissionStatus> ForegroundBackend::attend(const Submission& submission,
                                                          const SecretValues& secrets,
                                                          const SubmissionRecord& record) const {
  using Kind = ChildProcesses::Notice::Kind;
  const fs::path folder = submission.folder;
  AppendFile log(folder / kLogFile);
  const SignalQueue signals;
  ChildProcesses launcher;
  launcher.start({.arguments = {find_program("bash").value_or("/bin/bash"), folder / kLaunchScript},
                  .environment = secrets});
  // mpirun passes USR1 on and waits, where TERM leaves the ranks a second to save.
  bool may_save = submission.kind == Workload::Kind::kRecipe;
  bool was_told_to_stop = false;
  while (true) {
    const ChildProcesses::Notice notice = launcher.next(&signals, std::nullopt);
    if (notice.kind == Kind::kOutputLine || notice.kind == Kind::kErrorLine) {
      log.write(notice.line + "\n");
      print_message(notice.line);
    } else if (notice.kind == Kind::kSignal && notice.number != SIGTSTP) {
      launcher.signal(std::exchange(may_save, false) ? SIGUSR1 : SIGTERM);
      was_told_to_stop = true;
    } else if (notice.kind == Kind::kExited || notice.kind == Kind::kKilled) {
      SubmissionStatus end =
          read_outcome(folder, notice.number + (notice.kind == Kind::kKilled ? kSignalBase : 0));
      if (was_told_to_stop && end.state == SubmissionState::kFailed && end.detail.empty())
        end.state = SubmissionState::kStopped;
      SubmissionRecord ended = record;
      record_end(ended, end);
      return ended.end;
    }
  }
}

SubmissionStatus ForegroundBackend::status(const SubmissionRecord& record) const {
  if (record.end) return *record.end;
  if (!is_on_this_host(record))
    return {.detail =
                fmt::format("it was started on {}; ask there", python_text(record.receipt.handle["host"]))};
  if (is_alive(record)) return {.state = SubmissionState::kRunning};
  return latest(record).end.value_or(
      SubmissionStatus{.state = SubmissionState::kFailed, .detail = "its `braise run` was killed"});
}

void ForegroundBackend::logs(const SubmissionRecord& record, const LogRequest& request,
                             const TextSink& sink) const {
  read_logs([&] { return logs_of(record); }, request, [&] { return has_ended(status(record).state); }, sink);
}

void ForegroundBackend::cancel(const SubmissionRecord& record) const {
  if (!is_on_this_host(record))
    refuse("{} was started on {}; cancel it there", record.name, python_text(record.receipt.handle["host"]));
  if (!is_alive(record) || record.receipt.handle.contains("cancelled")) return;
  SubmissionRecord marked = record;
  marked.receipt.handle["cancelled"] = true;
  save_record(marked);
  if (::kill(record.receipt.handle["process"].get<pid_t>(), SIGTERM) != 0 && errno != ESRCH)
    fail("cannot signal the process of {}: {}", record.name, std::strerror(errno));
}

std::unique_ptr<Backend> local_backend() {
  return std::make_unique<LocalBackend>();
}

SubmissionRecord local_run_record(const std::string& name, const std::string& run_dir) {
  SubmissionRecord record{
      .name = name, .cluster_type = "local", .run_dir = run_dir, .receipt = this_process()};
  give_identity(record.id, record.created);
  record.receipt.handle["log_before"] = newest_log(run_dir);
  return record;
}

void record_end(SubmissionRecord& record, SubmissionStatus end) {
  if (end.state == SubmissionState::kStopped && latest(record).receipt.handle.contains("cancelled"))
    end.state = SubmissionState::kCancelled;
  if (record.folder.empty()) record.receipt.handle["last_log"] = newest_log(record.run_dir);
  record.end = std::move(end);
  save_record(record);
}

}  // namespace braise
