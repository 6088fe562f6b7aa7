// Renders the batch script, with its requeuing, and the scripts that each node runs.
#include <set>

#include "agent/nodes/node_place.h"
#include "base/strings.h"
#include "cluster/client.h"
#include "cluster/node_scripts.h"
#include "cluster/shared_folder.h"
#include "cluster/slurm/slurm.h"
#include "hydra/scalars.h"

namespace braise {
namespace {

using Runtime = SlurmSettings::Runtime;

constexpr const char* kDockerScript = "launch_docker_container.sh";
// After this many starts in a row without a newer checkpoint, a job is not requeued again.
constexpr int kMostIdleStarts = 5;

// sbatch reads a directive's quotes and backslashes by itself, and expands nothing.
std::string directive_line(const std::string& name, const std::string& value) {
  if (value.empty()) return fmt::format("#SBATCH --{}\n", name);
  if (shell_word(value) == value) return fmt::format("#SBATCH --{}={}\n", name, value);
  return fmt::format("#SBATCH --{}=\"{}\"\n", name,
                     replace_all(replace_all(value, "\\", "\\\\"), "\"", "\\\""));
}

std::string log_pattern(const Submission& submission, std::string_view extension) {
  return fmt::format("{}/log-%j.{}", replace_all(submission.folder, "%", "%%"), extension);
}

std::string directive_lines(const Submission& submission, const SlurmSettings& slurm) {
  std::map<std::string, std::string> all = slurm.directives;
  all["job-name"] = slurm.job_name;
  all["nodes"] = slurm.min_nodes < submission.nodes ? fmt::format("{}-{}", slurm.min_nodes, submission.nodes)
                                                    : std::to_string(submission.nodes);
  // With a range of nodes, Slurm would count the tasks for the fewest.
  if (slurm.min_nodes == submission.nodes) all["ntasks-per-node"] = "1";
  all["open-mode"] = "append";
  all["output"] = log_pattern(submission, "out");
  if (!slurm.one_log) all["error"] = log_pattern(submission, "err");
  if (const int64_t limit = submission.cluster.time_limit_seconds; limit > 0)
    all["time"] =
        fmt::format("{}-{:02}:{:02}:{:02}", limit / 86400, limit / 3600 % 24, limit / 60 % 60, limit % 60);
  if (submission.facts.value("gpu_gres", false) && !slurm.asks_for_gpus())
    all["gpus-per-node"] = std::to_string(submission.accelerators);
  if (!all.contains("exclusive") && !all.contains("cpus-per-gpu"))
    all.emplace("cpus-per-task", std::to_string(submission.tasks_per_node));
  if (!slurm.requeue) all["no-requeue"] = "";
  if (submission.kind == Workload::Kind::kRecipe) {
    if (slurm.requeue) all["requeue"] = "";
    all["signal"] = fmt::format("B:USR1@{}", std::max<int64_t>(1, slurm.save_seconds));
  }
  std::string lines;
  for (const auto& [name, value] : all) lines += directive_line(name, value);
  return lines;
}

// A container's runtime would refuse a mount that is not there yet, or make it as root.
std::string make_output_folders(const Submission& submission, const SlurmSettings& slurm) {
  std::vector<std::string> folders;
  for (const Mount& mount : slurm.mounts) {
    const auto is_output = [&](const NamedPath& named) {
      return named.output && lies_under(named.path, mount.source);
    };
    if (mount.source == mount.target && std::ranges::any_of(submission.paths, is_output))
      folders.push_back(mount.source);
  }
  return folders.empty() ? "" : fmt::format("mkdir -p {}\n", shell_words(folders));
}

std::string srun_line(const Submission& submission, const SlurmSettings& slurm) {
  std::vector<std::string> words = {"srun", "--ntasks-per-node=1", "--kill-on-bad-exit=1", "--export=ALL"};
  // A site's default may bind the node's one task, and all its ranks with it, to a single core.
  const auto binds = [](const std::string& word) { return word.starts_with("--cpu-bind"); };
  if (std::ranges::none_of(slurm.srun_args, binds)) words.emplace_back("--cpu-bind=none");
  if (slurm.auto_resume.value_or(submission.facts.value("hyperpod", false)))
    words.emplace_back("--auto-resume=1");
  if (slurm.runtime == Runtime::kEnroot) {
    std::vector<std::string> mounts;
    std::ranges::transform(slurm.mounts, std::back_inserter(mounts), &Mount::text);
    words.push_back("--container-image=" + submission.cluster.container);
    words.push_back(fmt::format("--container-mounts={}", fmt::join(mounts, ",")));
  }
  words.insert(words.end(), slurm.srun_args.begin(), slurm.srun_args.end());
  return fmt::format("{} \\\n  bash \"$folder/{}\"", shell_words(words),
                     slurm.runtime == Runtime::kDocker ? kDockerScript : kNodeScript);
}

std::string requeue_lines() {
  return fmt::format(R"sh(
# Each start notes how far the run has come. Steps that were not saved are no progress.
echo "step $(cat "$folder/{saved}" 2>/dev/null)" >>"$folder/starts"
if (($(tail -n {starts} "$folder/starts" | uniq -c | awk '{{ print $1; exit }}') == {starts})); then
  printf '1\n%s\n' 'the job has started {idle} times without saving a newer checkpoint; raise run.time_limit or cluster.save_seconds, or see its log' >"$folder/{outcome}"
  tail -n 1 "$folder/{outcome}" >&2
  rm "$folder/starts"
  finish 1
fi

# A busy controller drops requests.
insist() {{ "$@" || {{ sleep 5 && "$@"; }} || {{ sleep 15 && "$@"; }}; }}

# requeue_if STATE_AND_REASON. Slurm would bring back even a job that was cancelled, so we ask it first.
requeue_if() {{
  [[ ! -e $folder/{cancelled} && $(unset "${{!SQUEUE_@}}"; insist squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format='%T %r') == *"$1"* ]] || return
  echo "Requeuing job $SLURM_JOB_ID, which will continue from its newest checkpoint." >&2
  insist scontrol requeue "$SLURM_JOB_ID"
}}
)sh",
                     fmt::arg("saved", kSavedStepFile), fmt::arg("idle", kMostIdleStarts),
                     fmt::arg("starts", kMostIdleStarts + 1), fmt::arg("outcome", kEndingFile),
                     fmt::arg("cancelled", kCancelledFile));
}

std::string batch_script(const Submission& submission, const SlurmSettings& slurm) {
  const bool requeues = submission.kind == Workload::Kind::kRecipe && slurm.requeue;
  std::string script =
      script_head(submission, "Submit this with sbatch.") + directive_lines(submission, slurm);
  script += fmt::format(R"sh(
folder={0}
rm -f "$folder/{1}" "$folder/{2}"
{3}finish() {{
  echo "$1 ${{SLURM_RESTART_COUNT:-0}}" >"$folder/{2}"
  exit "$1"
}}
)sh",
                        shell_word(submission.folder), kEndingFile, kExitStatusFile,
                        make_output_folders(submission, slurm));
  if (submission.nodes > 1) {
    script += fmt::format(
        "\n# The nodes know each other by this.\nexport {0}=${{{0}:-$(od -An -N16 -tx1 /dev/urandom | tr -d "
        "' \\n')}}\n",
        kJobSecretVariable);
  }
  if (slurm.runtime == Runtime::kEnroot && submission.wants_gpus()) {
    script +=
        "\n# Without these, enroot gives an ordinary image no GPU driver.\n"
        "export NVIDIA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES:-all}\n"
        "export NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}\n";
  }
  if (requeues) script += requeue_lines();
  script += fmt::format(R"sh(
# USR1 warns of the time limit, and srun passes it on. At a TERM the tasks have had their own, and are saving.
signalled='' warned=''
trap 'signalled=1 warned=1; kill -USR1 "$!"' USR1
trap 'signalled=1{on_term}' TERM
{srun} &
wait "$!"
status=$?
while [[ -n $signalled ]]; do
  signalled=''
  wait "$!"
  status=$?
done

# srun's status is that of whichever task it killed last. Nodes that were still starting leave no outcome.
if read -r reported 2>/dev/null <"$folder/{outcome}"; then
  status=$reported
elif [[ -n $warned && $status != 0 ]]; then
  status={stopped}
fi
)sh",
                        fmt::arg("on_term", requeues ? "; requeue_if TimeLimit" : ""),
                        fmt::arg("srun", srun_line(submission, slurm)), fmt::arg("outcome", kEndingFile),
                        fmt::arg("stopped", kExitStopped));
  if (requeues)
    script += fmt::format("if ((status == {})) && requeue_if RUNNING; then exit 0; fi\n", kExitStopped);
  return script + "finish \"$status\"\n";
}

// scontrol is seldom in a container, so the first name of a list such as gpu-[3-5,9],b7 is found by hand.
constexpr std::string_view kPlaceLines = R"sh(
# The master is found inside the step, so that a step that runs again on a replaced node finds the new one.
master=${SLURM_STEP_NODELIST:-$SLURM_JOB_NODELIST}
range='^([^,[]*)\[([0-9]+)[^]]*\](.*)$'
while [[ $master =~ $range ]]; do master=${BASH_REMATCH[1]}${BASH_REMATCH[2]}${BASH_REMATCH[3]}; done
export NODE_RANK=$SLURM_NODEID NNODES=${SLURM_STEP_NUM_NODES:-$SLURM_NNODES} MASTER_ADDR=${master%%,*}
)sh";

std::string node_script(const Submission& submission, const SlurmSettings& slurm) {
  std::string script = script_head(submission, "Runs once on each node.") + "set -eo pipefail\n";
  script += kPlaceLines;
  if (submission.kind == Workload::Kind::kScript)
    script +=
        "# Lightning and others would take the one task on each node for the number of ranks.\n"
        "unset SLURM_NTASKS SLURM_NTASKS_PER_NODE\n";
  script += export_lines(submission);
  if (slurm.runtime == Runtime::kDocker) {
    for (const std::string& command : slurm.post_launch_commands) script += command + "\n";
  }
  return script + hand_over_lines(submission);
}

std::string registry_login(const std::string& image) {
  const std::string registry = image.substr(0, image.find('/'));
  const std::vector<std::string> parts = split(registry, '.');  // ACCOUNT.dkr.ecr.REGION.amazonaws.com
  if (parts.size() < 6 || parts[1] != "dkr" || parts[4] != "amazonaws") return "";
  return fmt::format(
      "aws ecr get-login-password --region {} | docker login --username AWS --password-stdin {}\n",
      shell_word(parts[3]), shell_word(registry));
}

std::string docker_script(const Submission& submission, const SlurmSettings& slurm) {
  std::string script = script_head(submission, "Starts one node's container.") + "set -eo pipefail\n" +
                       registry_login(submission.cluster.container);
  script += fmt::format(R"sh(name=braise-{}-$SLURM_NODEID
docker rm --force "$name" &>/dev/null || true # What a killed step may have left.
options=(--rm --init --name "$name" --network=host --uts=host --ipc=host --entrypoint=bash
  --ulimit memlock=-1 --ulimit stack=67108864 --cap-add=IPC_LOCK --security-opt seccomp=unconfined)
for device in /dev/infiniband/uverbs* /dev/gdrdrv /dev/neuron[0-9]*; do
  [[ ! -e $device ]] || options+=(--device "$device")
done
# A bare name takes its value from our environment, so no secret is on the command line.
for variable in "${{!SLURM_@}}"; do options+=(--env "$variable"); done
)sh",
                        submission.id);
  std::set<std::string> secrets(submission.secret_names.begin(), submission.secret_names.end());
  if (submission.nodes > 1) secrets.insert(kJobSecretVariable);
  for (const std::string& name : secrets) script += fmt::format("options+=(--env {})\n", name);
  if (submission.wants_gpus()) {
    script +=
        "gpus=${SLURM_STEP_GPUS:+\\\"device=$SLURM_STEP_GPUS\\\"}\noptions+=(--gpus \"${gpus:-all}\")\n";
  }
  for (const Mount& mount : slurm.mounts)
    script += fmt::format("options+=(--volume {})\n", shell_word(mount.text()));
  std::vector<std::string> rest = slurm.docker_args;
  rest.insert(rest.end(), {submission.cluster.container, submission.folder + "/" + kNodeScript});
  return script + fmt::format("exec docker run \"${{options[@]}}\" {}\n", shell_words(rest));
}

}  // namespace

std::vector<SubmissionFile> slurm_scripts(const Submission& submission, const SlurmSettings& slurm) {
  const std::string name = keep_only(slurm.job_name.substr(0, 100), "-", '_');
  std::vector<SubmissionFile> files = {{name + "_submission.sh", batch_script(submission, slurm), true},
                                       {kNodeScript, node_script(submission, slurm), true}};
  if (slurm.runtime == Runtime::kDocker)
    files.push_back({kDockerScript, docker_script(submission, slurm), true});
  return files;
}

}  // namespace braise
