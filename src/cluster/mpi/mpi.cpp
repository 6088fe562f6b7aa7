// The back end of cluster=mpi: mpirun starts one process on each host, which starts its ranks.
#include <unistd.h>

#include <set>

#include "base/files.h"
#include "base/strings.h"
#include "cluster/backend.h"
#include "cluster/client.h"
#include "cluster/foreground.h"
#include "cluster/node_scripts.h"
#include "cluster/shared_folder.h"
#include "hydra/scalars.h"

namespace braise {
namespace {

constexpr size_t kMaxHostFileBytes = size_t{1} << 20;
constexpr const char* kHostsFile = "hosts";

// The first word of each line. Slots are Braise's to fill, so what follows it is not read.
std::vector<std::string> read_hosts(const std::string& path) {
  std::vector<std::string> hosts;
  std::set<std::string> seen;
  int64_t number = 0;
  for (const std::string& line : split(decode_text(read_file(path, kMaxHostFileBytes), path), '\n')) {
    ++number;
    const std::string entry = trimmed(line.substr(0, line.find('#')));
    const std::string host = entry.substr(0, entry.find_first_of(" \t"));
    if (host.empty()) continue;
    if (host.starts_with('-') || !has_only(host, ".-_:@"))
      refuse("{}:{}: '{}' is not a host's name or address; write one on each line", path, number,
             host.substr(0, 80));
    // Batch systems list a host once for each of its slots.
    if (seen.insert(host).second) hosts.push_back(host);
  }
  return hosts;
}

bool is_loopback(const std::string& host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::vector<std::string> hosts_named(ClusterKeys& keys) {
  const std::string path = absolute_path(keys.text("hostfile"));
  if (path.empty()) return {"localhost"};
  std::vector<std::string> hosts;
  const std::string refusal = refusal_of([&] { hosts = read_hosts(path); });
  if (!refusal.empty()) keys.reject("hostfile", "cannot be used: {}", refusal);
  return hosts;
}

class MpiBackend : public ForegroundBackend {
 public:
  void check(Submission& submission, Problems& problems,
             std::vector<std::string>& /*warnings*/) const override {
    ClusterKeys keys(submission.cluster, problems);
    keys.allow_only("", {"hostfile", "mpirun_args"});
    keys.texts("mpirun_args");
    const size_t earlier = problems.messages().size();
    std::vector<std::string> hosts = hosts_named(keys);
    if (std::ssize(hosts) < submission.nodes && problems.messages().size() == earlier) {
      keys.reject("hostfile", "{}, but the job has {} nodes; name a file with a host on each line",
                  keys.has("hostfile") ? fmt::format("lists {} hosts", hosts.size()) : "is not set",
                  submission.nodes);
    }
    hosts.resize(submission.nodes);
    if (is_loopback(hosts[0]) && !std::ranges::all_of(hosts, is_loopback) &&
        problems.messages().size() == earlier) {
      keys.reject(
          "hostfile",
          "starts with {}, by which the other hosts cannot reach the master; write this machine's name",
          hosts[0]);
    }
    submission.facts["hosts"] = hosts;
  }

  void inspect(Submission& /*submission*/, bool dry_run) const override {
    if (!dry_run && !find_program("mpirun"))
      fail("mpirun is not on PATH; install Open MPI, or add --dry-run to only write the files");
  }

  std::vector<SubmissionFile> render(const Submission& submission) const override {
    const auto hosts = submission.facts.at("hosts").get<std::vector<std::string>>();
    const std::string master = hosts[0].substr(hosts[0].find('@') + 1);
    const std::string node_script = fmt::format(
        "{}export NODE_RANK=$OMPI_COMM_WORLD_RANK NNODES=$OMPI_COMM_WORLD_SIZE MASTER_ADDR={}\n{}{}",
        script_head(submission, "Runs once on each host."), master, export_lines(submission),
        hand_over_lines(submission));
    return {{kLaunchScript, launch_script(submission), true},
            {kNodeScript, node_script, true},
            {kHostsFile, fmt::format("{}\n", fmt::join(hosts, "\n"))}};
  }

  std::vector<Finding> diagnose(const ClusterSpec& cluster) const override {
    using Level = Finding::Level;
    if (!find_program("mpirun"))
      return {{Level::kProblem, "mpirun is not on PATH", "Install Open MPI on every host"}};
    const std::string banner = run_client({{"mpirun", "--version"}}).output;
    const std::string version = banner.substr(0, banner.find('\n'));
    std::vector<Finding> findings;
    if (version.find("Open MPI") == std::string::npos && version.find("OpenRTE") == std::string::npos) {
      findings.push_back(
          {Level::kProblem, "mpirun is not Open MPI's: " + version, "Put Open MPI's first on PATH"});
    } else {
      findings.push_back({Level::kOk, version});
    }
    Problems problems;
    ClusterKeys keys(cluster, problems);
    const std::vector<std::string> hosts = hosts_named(keys);
    if (!problems.empty()) {
      findings.push_back({Level::kProblem, problems.messages()[0], "Name a file with a host on each line"});
    } else if (keys.has("hostfile")) {
      findings.push_back({Level::kOk, fmt::format("the host file lists {} hosts", hosts.size())});
    } else {
      findings.push_back({Level::kWarning, "cluster.hostfile is not set, so a job has only this machine",
                          "Name a file with a host on each line"});
    }
    if (::geteuid() == 0 && std::getenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM") == nullptr &&
        std::ranges::count(keys.texts("mpirun_args"), "--allow-run-as-root") == 0) {
      findings.push_back({Level::kProblem, "mpirun refuses to run as root",
                          "Use another account, or set cluster.mpirun_args=[--allow-run-as-root]"});
    }
    return findings;
  }

 private:
  static std::string launch_script(const Submission& submission) {
    ClusterKeys keys(submission.cluster);
    // Mapping by `seq` gives rank k to line k. Other mappings put mpirun's own host first.
    std::vector<std::string> words = {"mpirun",     "-np",       std::to_string(submission.nodes),
                                      "--hostfile", kHostsFile,  "--map-by",
                                      "seq",        "--bind-to", "none",
                                      "-x",         "PATH"};
    for (const std::string& name : submission.secret_names) words.insert(words.end(), {"-x", name});
    std::ranges::move(option_words(keys.texts("mpirun_args")), std::back_inserter(words));
    words.insert(words.end(), {"bash", submission.folder + "/" + kNodeScript});
    return fmt::format("{}cd {} || exit\nrm -f {}\nexec {}\n",
                       script_head(submission, "Starts the job on every host."),
                       shell_word(submission.folder), kEndingFile, shell_words(words));
  }
};

}  // namespace

std::unique_ptr<Backend> mpi_backend() {
  return std::make_unique<MpiBackend>();
}

}  // namespace braise
