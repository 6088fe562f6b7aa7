#include "launch/foreground.h"

#include <unistd.h>

#include <cstring>
#include <fstream>

#include "agent/folders.h"
#include "agent/run_folder.h"
#include "base/host.h"
#include "base/process.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "launch/client.h"
#include "launch/job_records.h"
#include "launch/node_scripts.h"
#include "launch/shared_folder.h"
#include "recipe/node.h"

namespace braise {
namespace {

constexpr const char* kLogFile = "log.out";
constexpr int kSignalBase = 128;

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

bool is_on_this_host(const JobRecord& job) {
  return job.receipt.handle.at("host") == host_name();
}

bool is_alive(const JobRecord& job) {
  return start_time(job.receipt.handle.at("process")) == job.receipt.handle.at("started").get<std::string>();
}

// The record may have changed since it was read.
JobRecord latest(const JobRecord& job) {
  for (const JobRecord& other : list_records()) {
    if (other.id == job.id) return other;
  }
  return job;
}

// Rank 0's, oldest first.
std::vector<fs::path> engine_logs(const fs::path& run_dir) {
  std::vector<fs::path> logs;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(run_dir / kLogFolder, absent)) {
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

std::vector<fs::path> logs_of(const JobRecord& job) {
  if (!job.folder.empty()) return {fs::path(job.folder) / kLogFile};
  std::vector<fs::path> logs = engine_logs(job.run_dir);
  const Json& handle = job.receipt.handle;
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

  std::vector<LaunchFile> render(const Submission& submission) const override {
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

std::optional<JobStatus> ForegroundBackend::attend(const Submission& submission, const SecretValues& secrets,
                                                   const JobRecord& job) const {
  using Kind = ChildProcesses::Notice::Kind;
  const fs::path folder = submission.folder;
  AppendFile log(folder / kLogFile);
  const SignalQueue signals;
  ChildProcesses launcher;
  launcher.start({.arguments = {find_program("bash").value_or("/bin/bash"), folder / kLaunchScript},
                  .environment = secrets});
  // mpirun passes USR1 on and waits, where TERM leaves the ranks a second to save.
  bool may_save = submission.kind == ClusterWorkload::Kind::kRecipe;
  bool was_told_to_stop = false;
  while (true) {
    const ChildProcesses::Notice notice = launcher.next(signals, std::nullopt);
    if (notice.kind == Kind::kOutputLine || notice.kind == Kind::kErrorLine) {
      log.write(notice.line + "\n");
      print_message(notice.line);
    } else if (notice.kind == Kind::kSignal && notice.number != SIGTSTP) {
      launcher.signal(std::exchange(may_save, false) ? SIGUSR1 : SIGTERM);
      was_told_to_stop = true;
    } else if (notice.kind == Kind::kExited || notice.kind == Kind::kKilled) {
      JobStatus end = read_outcome(folder, notice.number + (notice.kind == Kind::kKilled ? kSignalBase : 0));
      if (was_told_to_stop && end.state == JobState::kFailed && end.detail.empty())
        end.state = JobState::kStopped;
      JobRecord ended = job;
      record_end(ended, end);
      return ended.end;
    }
  }
}

JobStatus ForegroundBackend::status(const JobRecord& job) const {
  if (job.end) return *job.end;
  if (!is_on_this_host(job))
    return {.detail =
                fmt::format("it was started on {}; ask there", python_text(job.receipt.handle["host"]))};
  if (is_alive(job)) return {.state = JobState::kRunning};
  return latest(job).end.value_or(
      JobStatus{.state = JobState::kFailed, .detail = "its `braise run` was killed"});
}

void ForegroundBackend::logs(const JobRecord& job, const LogRequest& request, const TextSink& sink) const {
  read_logs([&] { return logs_of(job); }, request, [&] { return has_ended(status(job).state); }, sink);
}

void ForegroundBackend::cancel(const JobRecord& job) const {
  if (!is_on_this_host(job))
    refuse("{} was started on {}; cancel it there", job.name, python_text(job.receipt.handle["host"]));
  if (!is_alive(job) || job.receipt.handle.contains("cancelled")) return;
  JobRecord marked = job;
  marked.receipt.handle["cancelled"] = true;
  save_record(marked);
  if (::kill(job.receipt.handle["process"].get<pid_t>(), SIGTERM) != 0 && errno != ESRCH)
    fail("cannot signal the process of {}: {}", job.name, std::strerror(errno));
}

int ForegroundBackend::leave_node(const Submission& submission, int status, const std::string& cause) const {
  return report_outcome(submission, status, cause);
}

std::unique_ptr<Backend> local_backend() {
  return std::make_unique<LocalBackend>();
}

JobRecord local_run_record(const std::string& name, const std::string& run_dir) {
  JobRecord job{.name = name, .cluster_type = "local", .run_dir = run_dir, .receipt = this_process()};
  give_identity(job.id, job.created);
  job.receipt.handle["log_before"] = newest_log(run_dir);
  return job;
}

void record_end(JobRecord& job, JobStatus end) {
  if (end.state == JobState::kStopped && latest(job).receipt.handle.contains("cancelled"))
    end.state = JobState::kCancelled;
  if (job.folder.empty()) job.receipt.handle["last_log"] = newest_log(job.run_dir);
  job.end = std::move(end);
  save_record(job);
}

}  // namespace braise
