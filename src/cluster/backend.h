// The interface of a type of cluster, and the states and records of what is submitted to one.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "cluster/submission.h"

namespace braise {

struct Launch;

// kStopped: it saved and ended before its last step, and the same command continues it.
enum class SubmissionState {
  kPending,
  kRunning,
  kSuspended,
  kCompleted,
  kStopped,
  kFailed,
  kCancelled,
  kUnknown
};

const char* state_name(SubmissionState state);
bool has_ended(SubmissionState state);  // True for kUnknown too.

struct SubmissionStatus {
  SubmissionState state = SubmissionState::kUnknown;
  std::string detail;    // The scheduler's own reason, if it gives one.
  int64_t restarts = 0;  // Those that the scheduler made.
  std::optional<int> exit_status;
};

// What the scheduler gave us for a submission.
struct Receipt {
  std::string scheduler_id;      // Slurm's number, or the name of a Kubernetes or SageMaker job.
  Json handle = Json::object();  // Whatever else finds the job again: a namespace, a region.
};

// A submitted job, as `jobs`, `status`, `logs` and `cancel` know it.
struct SubmissionRecord {
  std::string id;
  std::string name;
  std::string cluster_type;
  std::string created;
  std::string folder;   // Submission::folder
  std::string run_dir;  // Empty if this machine cannot see it.
  int64_t nodes = 1;
  Receipt receipt;
  std::optional<SubmissionStatus> end;  // Kept once it is seen, since schedulers forget.
  // Tells apart jobs that were created within one second.
  int64_t order = std::chrono::system_clock::now().time_since_epoch().count();
};

struct LogRequest {
  bool follow = false;          // Return only when the job has ended.
  std::optional<int64_t> tail;  // Start this many lines before the end.
};

// Takes text in pieces of any length.
using TextSink = std::function<void(std::string_view)>;

// One line of `braise doctor`.
struct Finding {
  enum class Level { kOk, kWarning, kProblem };
  Level level;
  std::string what;
  std::string mend;  // Empty if all is well.
};

// A type of cluster: a pure renderer, and a thin driver of the platform's own client. A driver that fails
// says so in the client's own words.
class Backend {
 public:
  virtual ~Backend() = default;

  // Reads the cluster's keys and adds all that this cluster would not take to `problems`. It may complete
  // the submission, with a placeholder for each of its `needs`. It runs nothing and writes nothing.
  virtual void check(Submission& submission, Problems& problems,
                     std::vector<std::string>& warnings) const = 0;

  // check() sees only the secrets' names. This is for limits on their values.
  virtual void check_secrets(const SecretValues& /*secrets*/, Problems& /*problems*/,
                             std::vector<std::string>& /*warnings*/) const {}

  // Whether its launch script draws the secret by which the nodes know each other.
  virtual bool draws_job_secret() const { return false; }

  // Asks the cluster what render() needs, for Submission::facts. A dry run must do without an answer.
  virtual void inspect(Submission& /*submission*/, bool /*dry_run*/) const {}

  // The back end's own files, which go into Submission::folder beside node_files().
  virtual std::vector<SubmissionFile> render(const Submission& submission) const = 0;

  // The files have been written by now. Returns without waiting for the job.
  virtual Receipt submit(const Submission& submission, const SecretValues& secrets) const = 0;

  // Waits for the job, which is on record by now, and returns its end. Nothing if `run` does not wait.
  virtual std::optional<SubmissionStatus> attend(const Submission& /*submission*/,
                                                 const SecretValues& /*secrets*/,
                                                 const SubmissionRecord& /*record*/) const {
    return std::nullopt;
  }

  virtual SubmissionStatus status(const SubmissionRecord& record) const = 0;
  virtual void logs(const SubmissionRecord& record, const LogRequest& request,
                    const TextSink& sink) const = 0;
  virtual void cancel(const SubmissionRecord& record) const = 0;

  // Clients, credentials and whatever else a submission with these settings needs. It does not throw.
  virtual std::vector<Finding> diagnose(const ClusterSpec& cluster) const = 0;

  // The first thing that `braise node` does. A back end that cannot set NODE_RANK, NNODES, MASTER_ADDR and
  // MASTER_PORT from outside sets them here, in this process's environment.
  virtual void enter_node(Submission& /*submission*/) const {}

  // For a recipe: on every node before it trains, and on node 0 afterwards, with the summary of run_launch().
  virtual void prepare_launch(const Submission& /*submission*/, Launch& /*launch*/) const {}
  virtual void check_result(const Launch& /*launch*/, const Json& /*summary*/) const {}

  // The last thing that `braise node` does. Takes the agent's exit status and the cause of a failure, and
  // gives the process's status. By default it writes them to kEndingFile, in a folder that must be shared.
  virtual int leave_node(const Submission& submission, int status, const std::string& cause) const;
};

std::unique_ptr<Backend> local_backend();
std::unique_ptr<Backend> mpi_backend();
std::unique_ptr<Backend> slurm_backend();
std::unique_ptr<Backend> kubernetes_backend();
std::unique_ptr<Backend> sagemaker_backend();

// One of those, by ClusterSpec::type.
std::unique_ptr<Backend> make_backend(const std::string& cluster_type);

// `braise node`: does this node's part of the submission in `folder`, and prints any error. All nodes of a
// job return the same exit status. A run that trainer.max_time ends gives 0.
int run_node(const fs::path& folder);

}  // namespace braise
