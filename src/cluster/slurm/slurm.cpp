// The back end of cluster=slurm, through sbatch, squeue, sacct, sinfo and scancel.
#include "cluster/slurm/slurm.h"

#include <link.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <set>

#include "agent/launch.h"
#include "base/files.h"
#include "base/folders.h"
#include "base/strings.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "cluster/backend.h"
#include "cluster/client.h"
#include "cluster/shared_folder.h"
#include "recipe/to_workload/node_type.h"

namespace braise {
namespace {

constexpr const char* kHyperPodLogs = "/var/log/aws/clusters";
// While following a log, this many status requests in a row may fail, as on a busy controller.
constexpr int kMostUnanswered = 10;

SlurmSettings checked_settings(const Submission& submission) {
  Problems problems;
  std::vector<std::string> said_before;
  SlurmSettings slurm = read_slurm_settings(submission, problems, said_before);
  problems.refuse_if_any();
  return slurm;
}

// The folders of this program and of the libraries that it does not take from the system.
std::set<std::string> installation_folders() {
  std::set<std::string> folders = {program_folder()};
  ::dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        const fs::path prefix = fs::path(library->dlpi_name).lexically_normal().parent_path().parent_path();
        const bool of_system = prefix == "/" || prefix == "/usr" || prefix == "/lib" || prefix == "/usr/lib";
        if (prefix.is_absolute() && !of_system) static_cast<std::set<std::string>*>(found)->insert(prefix);
        return 0;
      },
      &folders);
  return folders;
}

// A link within a mounted folder leads nowhere in the container unless its target is mounted too.
void add_link_targets(const Submission& submission, std::set<std::string>& mounts) {
  for (const NamedPath& named : submission.paths) {
    for (fs::path path = named.path; path.has_relative_path(); path = path.parent_path()) {
      std::error_code absent;
      const fs::path target = fs::canonical(path, absent);
      if (absent) continue;  // An output that the job will create.
      if (target != path) mounts.insert(target);
      break;
    }
  }
}

std::vector<std::string> variables_starting_with(std::string_view prefix) {
  std::vector<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with(prefix)) names.emplace_back(text.substr(0, text.find('=')));
  }
  return names;
}

// sbatch lets SBATCH_PARTITION and the like beat the script's directives, and hands the variables of a job
// that we run inside on to the new job's srun.
void forget_rival_variables(const std::string& script) {
  for (const std::string& name : variables_starting_with("SBATCH_")) {
    std::string option = name == "SBATCH_TIMELIMIT" ? "time" : lower_case(name.substr(name.find('_') + 1));
    std::ranges::replace(option, '_', '-');
    if (option == "mem-per-node") option = "mem";
    if (option == "no-requeue") option = "requeue";
    const std::string directive = "\n#SBATCH --" + option;
    if (script.find(directive + "=") != script.npos || script.find(directive + "\n") != script.npos)
      ::unsetenv(name.c_str());
  }
  if (std::getenv("SLURM_JOB_ID") == nullptr) return;
  for (const std::string& name : variables_starting_with("SLURM_")) {
    const bool finds_cluster =
        name.starts_with("SLURM_CONF") || name == "SLURM_CLUSTERS" || name == "SLURM_JWT";
    if (!finds_cluster) ::unsetenv(name.c_str());
  }
}

// The GRES of each kind of node in the partitions that a job would go to.
ClientResult list_gres(const std::string& partition) {
  ClientCall call{{"sinfo", "--noheader", "--format=%P %G"}};
  if (!partition.empty()) call.arguments.push_back("--partition=" + partition);
  return run_client(call);
}

bool has_gpu_gres(const std::string& listing, bool partition_is_named) {
  const bool only_default = !partition_is_named && listing.find("* ") != std::string::npos;
  return std::ranges::any_of(split(listing, '\n'), [&](const std::string& line) {
    if (only_default && line.find("* ") == std::string::npos) return false;
    return line.find(" gpu:") != std::string::npos || line.find(",gpu:") != std::string::npos;
  });
}

std::string partition_of(const ClusterSpec& cluster) {
  const std::vector<std::string> names = ClusterKeys(cluster).texts("partition");
  return names.empty() ? environment_variable("SBATCH_PARTITION") : fmt::format("{}", fmt::join(names, ","));
}

// What squeue knows of a job.
struct Queued {
  std::string state;
  std::string reason;
  int64_t restarts = 0;
  int wait_status = 0;
};

// Nothing once Slurm has forgotten the job, or has given its number to another.
std::optional<Queued> ask_queue(const SubmissionRecord& record) {
  // The user's own filters would hide the job.
  for (const std::string& name : variables_starting_with("SQUEUE_")) ::unsetenv(name.c_str());
  const ClientResult result =
      run_client({{"squeue", "--noheader", "--states=all", "--jobs=" + record.receipt.scheduler_id,
                   "--Format=State:32|,RestartCnt:12|,exit_code:12|,Reason:200|,Command:4096"}});
  if (result.status != 0 && result.errors.find("Invalid job id") == std::string::npos)
    fail("squeue failed: {}", result.message());
  const std::vector<std::string> fields = split(result.output, '|');
  if (fields.size() < 5 || result.output.find(record.id) == std::string::npos) return std::nullopt;
  return Queued{trimmed(fields[0]), trimmed(fields[3]), std::strtol(fields[1].c_str(), nullptr, 10),
                static_cast<int>(std::strtol(fields[2].c_str(), nullptr, 10))};
}

// For a job that never ran, or died with its batch script. Nothing where Slurm keeps no accounts.
std::optional<Queued> ask_accounts(const SubmissionRecord& record) {
  if (!find_program("sacct")) return std::nullopt;
  const ClientResult result =
      run_client({{"sacct", "--noheader", "--allocations", "--parsable2",
                   "--jobs=" + record.receipt.scheduler_id, "--format=State,SubmitLine"}});
  if (result.status != 0 || result.output.find(record.id) == std::string::npos) return std::nullopt;
  return Queued{result.output.substr(0, result.output.find_first_of(" |"))};  // "CANCELLED by 1000"
}

// From the files that the batch script and cancel() have left.
SubmissionStatus status_on_disk(const fs::path& folder) {
  SubmissionStatus status{.detail = "Slurm no longer knows the job, and it left no exit status"};
  std::ifstream file(folder / kExitStatusFile);
  if (int exit_status = 0; file >> exit_status) {
    status = read_outcome(folder, exit_status);
    file >> status.restarts;
  }
  if (is_present(folder / kCancelledFile) && status.state != SubmissionState::kCompleted)
    return {.state = SubmissionState::kCancelled, .restarts = status.restarts};
  return status;
}

SubmissionStatus status_in_queue(const Queued& queued, const fs::path& folder) {
  static const std::map<std::string, SubmissionState> states = {
      {"RUNNING", SubmissionState::kRunning},     {"COMPLETING", SubmissionState::kRunning},
      {"SIGNALING", SubmissionState::kRunning},   {"STAGE_OUT", SubmissionState::kRunning},
      {"RESIZING", SubmissionState::kRunning},    {"SUSPENDED", SubmissionState::kSuspended},
      {"STOPPED", SubmissionState::kSuspended},   {"COMPLETED", SubmissionState::kCompleted},
      {"CANCELLED", SubmissionState::kCancelled}, {"FAILED", SubmissionState::kFailed},
      {"TIMEOUT", SubmissionState::kFailed},      {"NODE_FAIL", SubmissionState::kFailed},
      {"PREEMPTED", SubmissionState::kFailed},    {"BOOT_FAIL", SubmissionState::kFailed},
      {"DEADLINE", SubmissionState::kFailed},     {"OUT_OF_MEMORY", SubmissionState::kFailed}};
  const auto known = states.find(queued.state);
  SubmissionStatus status{.state = known == states.end() ? SubmissionState::kPending : known->second,
                          .detail = queued.reason == "None" ? "" : queued.reason,
                          .restarts = queued.restarts};
  if (status.state == SubmissionState::kCompleted) status.exit_status = 0;
  if (status.state != SubmissionState::kFailed) return status;
  if (WIFEXITED(queued.wait_status) && WEXITSTATUS(queued.wait_status) != 0) {
    const SubmissionStatus outcome = read_outcome(folder, WEXITSTATUS(queued.wait_status));
    status.state = outcome.state;
    status.exit_status = outcome.exit_status;
    if (queued.state == "FAILED") status.detail = outcome.detail;
  }
  if (queued.state != "FAILED") status.detail = queued.state;
  return status;
}

// Tells the batch script of each checkpoint, so that it can see whether a requeued job makes progress.
struct SavedStepSink : EventSink {
  explicit SavedStepSink(fs::path path) : file(std::move(path)) {}
  void on_event(const Json& event) override {
    if (event["event"] == "checkpoint") std::ofstream(file) << event["step"] << "\n";
  }
  fs::path file;
};

class SlurmBackend : public Backend {
 public:
  void check(Submission& submission, Problems& problems, std::vector<std::string>& warnings) const override {
    std::string& image = submission.cluster.container;
    if (is_image_file(image)) {
      image = absolute_path(image);  // pyxis would look for a bare name in Docker Hub.
      if (!is_present(image))
        warnings.push_back(
            fmt::format("container is {}, which is not on this machine; every node must have it", image));
    }
    read_slurm_settings(submission, problems, warnings);
  }

  // So that launch files which are submitted by hand have a secret too.
  bool draws_job_secret() const override { return true; }

  void inspect(Submission& submission, bool dry_run) const override {
    if (!dry_run && !find_program("sbatch"))
      fail("sbatch is not on PATH; submit from a login node, or add --dry-run to only write the files");
    Json& facts = submission.facts;
    facts["hyperpod"] = is_present(kHyperPodFolder);
    if (!submission.cluster.container.empty()) {
      const bool runs_this_braise =
          submission.kind == Workload::Kind::kRecipe && (is_within(submission.program, program_folder()) ||
                                                         submission.program.starts_with(submission.folder));
      std::set<std::string> mounts = runs_this_braise ? installation_folders() : std::set<std::string>();
      if (is_present(kHyperPodLogs)) mounts.insert(kHyperPodLogs);
      add_link_targets(submission, mounts);
      facts["more_mounts"] = mounts;
    }
    if (checked_settings(submission).asks_for_gpus() || !submission.wants_gpus()) return;
    const std::string partition = partition_of(submission.cluster);
    const ClientResult gres =
        !dry_run && find_program("sinfo")
            ? list_gres(partition)
            : ClientResult{1, "", dry_run ? "a dry run does not ask" : "sinfo is not on PATH"};
    if (gres.status == 0) {
      facts["gpu_gres"] = has_gpu_gres(gres.output, !partition.empty());
    } else {
      print_warning(
          fmt::format("the job asks for no GPUs by name, since Slurm did not say whether it has them as GRES "
                      "({}); if it has, add cluster.gpus_per_node={}",
                      gres.message(), submission.accelerators));
    }
  }

  std::vector<SubmissionFile> render(const Submission& submission) const override {
    return slurm_scripts(submission, checked_settings(submission));
  }

  Receipt submit(const Submission& submission, const SecretValues& secrets) const override {
    const SubmissionFile batch = render(submission).front();
    const fs::path script = fs::path(submission.folder) / batch.name;
    forget_rival_variables(batch.text);
    const ClientResult result =
        run_client({.arguments = {"sbatch", "--parsable", "--export=ALL", script}, .environment = secrets});
    if (result.status != 0)
      fail("Slurm did not take the job:\n{}\nThe script is {}", result.message(), display_path(script));
    if (!trimmed(result.errors).empty()) print_message(trimmed(result.errors));
    // "ID" or "ID;CLUSTER". A site's wrapper may print more before it, or the usual sentence.
    std::string id = trimmed(result.output);
    id.erase(0, id.find_last_of(" \n") + 1);
    id = id.substr(0, id.find(';'));
    if (id.empty() || id.find_first_not_of("0123456789") != std::string::npos)
      fail("sbatch succeeded but gave no job's number, so look for the job with squeue. It printed: {}",
           result.output);
    return {id};
  }

  SubmissionStatus status(const SubmissionRecord& record) const override {
    if (const std::optional<Queued> queued = ask_queue(record))
      return status_in_queue(*queued, record.folder);
    SubmissionStatus left = status_on_disk(record.folder);
    if (left.state != SubmissionState::kUnknown) return left;
    const std::optional<Queued> past = ask_accounts(record);
    const SubmissionStatus recorded = past ? status_in_queue(*past, record.folder) : left;
    return has_ended(recorded.state) ? recorded : left;
  }

  void logs(const SubmissionRecord& record, const LogRequest& request, const TextSink& sink) const override {
    const std::string stem = fmt::format("{}/log-{}", record.folder, record.receipt.scheduler_id);
    int unanswered = 0;
    const auto is_over = [&] {
      try {
        const bool ended = has_ended(status(record).state);
        unanswered = 0;
        return ended;
      } catch (const std::runtime_error&) {
        if (++unanswered == kMostUnanswered) throw;
        return false;
      }
    };
    read_logs([&] { return std::vector<fs::path>{stem + ".out", stem + ".err"}; }, request, is_over, sink);
  }

  void cancel(const SubmissionRecord& record) const override {
    client_output({{"scancel", record.receipt.scheduler_id}});
    std::ofstream{fs::path(record.folder) / kCancelledFile};
  }

  std::vector<Finding> diagnose(const ClusterSpec& cluster) const override {
    using Level = Finding::Level;
    for (const std::string client : {"sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo"}) {
      if (!find_program(client))
        return {{Level::kProblem, client + " is not on PATH", "Work from one of the cluster's login nodes"}};
    }
    const std::string partition = partition_of(cluster);
    const ClientResult gres = list_gres(partition);
    if (gres.status != 0) {
      return {{Level::kProblem, "Slurm does not answer: " + gres.message(),
               "Check `scontrol ping`, or ask the cluster's owner"}};
    }
    std::vector<Finding> findings = {
        {Level::kOk, trimmed(run_client({{"sbatch", "--version"}}).output) + " answers"}};
    if (trimmed(gres.output).empty()) {
      findings.push_back({Level::kProblem, "there is no partition " + partition,
                          "Set cluster.partition to one that `sinfo` lists"});
    } else if (has_gpu_gres(gres.output, !partition.empty())) {
      findings.push_back({Level::kOk, "GPUs are GRES here, so jobs ask for them"});
    } else {
      findings.push_back({Level::kOk, "the partition has no GPUs as GRES, so jobs ask for whole nodes"});
    }
    if (is_present(kHyperPodFolder))
      findings.push_back({Level::kOk, "this is HyperPod, so steps get --auto-resume=1"});
    if (is_image_file(cluster.container) &&
        run_client({{"srun", "--help"}}).output.find("--container-image") == std::string::npos)
      findings.push_back({Level::kProblem, "srun has no --container-image",
                          "Have pyxis installed, or use a docker image or none"});
    return findings;
  }

  // HyperPod runs a step again without the batch script, which would have removed the last outcome.
  void enter_node(Submission& submission) const override {
    std::error_code absent;
    if (submission.facts.value("hyperpod", false) && environment_variable("NODE_RANK") == "0")
      fs::remove(fs::path(submission.folder) / kEndingFile, absent);
  }

  void prepare_launch(const Submission& submission, Launch& launch) const override {
    if (launch.place->rank != 0) return;
    launch.sinks.push_back(std::make_shared<SavedStepSink>(fs::path(submission.folder) / kSavedStepFile));
  }
};

}  // namespace

std::unique_ptr<Backend> slurm_backend() {
  return std::make_unique<SlurmBackend>();
}

}  // namespace braise
