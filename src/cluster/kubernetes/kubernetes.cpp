// The back end of cluster=k8s: inspects the cluster, submits, follows logs and diagnoses.
#include "cluster/kubernetes/kubernetes.h"

#include <algorithm>
#include <set>
#include <thread>

#include "agent/nodes/node_place.h"
#include "base/terminal.h"
#include "cluster/kubernetes/creation.h"
#include "cluster/kubernetes/kubectl.h"
#include "cluster/records.h"
#include "hydra/yaml.h"
#include "recipe/secrets.h"

namespace braise {
namespace {

using Facts = KubernetesFacts;
using Level = Finding::Level;

constexpr auto kPollPause = std::chrono::seconds(2);

// From Submission::facts, or from a Receipt's handle.
Kubectl kubectl_for(const Json& found) {
  return {member_text(found, {Facts::kContext}), member_text(found, {Facts::kNamespace})};
}

// The context and namespace by name, so that the job is found again whatever becomes current later.
Kubectl pinned_kubectl(const KubernetesSettings& settings) {
  Kubectl kubectl{settings.context, settings.space};
  kubectl.pin_context();
  if (kubectl.space.empty()) kubectl.space = "default";
  return kubectl;
}

// The queue that SageMaker's task governance wants the job in, or "".
std::string find_managed_queue(const Kubectl& kubectl, const KubernetesSettings& settings) {
  if (settings.scheduler == "Kueue" || settings.scheduler == "None") return "";
  const std::string stem = managed_queue_stem(kubectl);
  if (stem.empty() && settings.scheduler == "SageMaker") {
    refuse(
        "the scheduler type is SageMaker, but SageMaker does not manage the namespace {}; choose a namespace "
        "that it manages, or the scheduler type Kueue or None",
        kubectl.space);
  }
  if (stem.empty()) return "";
  if (!settings.priority.empty() && kubectl.may("get", "workloadpriorityclasses.kueue.x-k8s.io") &&
      !kubectl.find("workloadpriorityclasses.kueue.x-k8s.io", settings.priority)) {
    refuse("the priority {} is not one of the cluster's; `kubectl get workloadpriorityclasses` lists them",
           settings.priority);
  }
  return stem + "-localqueue";
}

// Of the kinds that the cluster has, the first that the user may create, unless the settings name one.
std::string choose_kind(const Kubectl& kubectl, const KubernetesSettings& settings) {
  if (settings.kind != "auto") return settings.kind;
  if (kubectl.serves("kubeflow.org/v1", "pytorchjobs")) return "PyTorchJob";
  const bool has_trainer = kubectl.serves(kTrainerVersion, "trainjobs") &&
                           kubectl.may("create", kTrainJobs) && kubectl.may("create", kTrainingRuntimes);
  return has_trainer ? "TrainJob" : "Job";
}

// Returns the earlier job of this name, if any. Refuses if it is still live, since both would train one run.
std::optional<TrainingResource> find_earlier_job(const Kubectl& kubectl, const std::string& name) {
  std::optional<TrainingResource> earlier;
  for (TrainingResource& job :
       list_kubernetes_jobs(kubectl, "", {"--field-selector=metadata.name=" + name})) {
    if (job.label(kSubmissionLabel).empty() ||
        !(job.has_ended() || has_ended(kubernetes_status(job, list_pods(kubectl, job)).state))) {
      refuse(
          "the namespace {0} has a job named {1} already ({2}). Pick another run name, or end that job: "
          "`braise cancel-job --job-name {1} -n {0}`",
          kubectl.space, name, job.state());
    }
    earlier = std::move(job);
  }
  const std::vector<Json> pods = kubectl.list(
      "pods", {fmt::format("--selector={}={}", kJobLabel, name), "--field-selector=status.phase=Running"});
  if (!pods.empty()) {
    refuse("the pod {} of this run's last job is still saving or stopping; try again when it has gone",
           member_text(pods.front(), {"metadata", "name"}));
  }
  return earlier;
}

// Has the server check a pod. A job's controller would retry a bad one for ever, and only log events.
void try_pod(const Kubectl& kubectl, const Json& pod) {
  const ClientResult result = kubectl.run({"create", "--dry-run=server", "--filename=-"}, json_text(pod));
  if (result.status == 0 || is_denied(result)) return;
  if (result.errors.find("exceeded quota") == std::string::npos) {
    fail("the cluster would not take this job's pods: {}", result.message());
  }
  print_warning("the pods will wait for the namespace's quota: " + result.message());
}

// Prints node 0's log through the pods and containers that it has had, each line once.
class LogReader {
 public:
  LogReader(const Kubectl& kubectl, const LogRequest& request, const TextSink& sink)
      : kubectl_(kubectl), request_(request), sink_(sink) {}

  void read(const std::vector<Json>& pods) {
    std::vector<Json> started;
    std::ranges::copy_if(pods, std::back_inserter(started), [](const Json& pod) {
      return node_of_pod(pod) == 0 && !member_text(container_status(pod), {"containerID"}).empty();
    });
    for (const Json& pod : started) {
      const std::string id = member_text(pod, {"metadata", "uid"});
      if (request_.tail && first_ && &pod != &started.back()) ended_.insert(id);
      if (ended_.contains(id)) continue;
      read_pod(pod, last_stamps_[id]);
      const std::string phase = member_text(pod, {"status", "phase"});
      if (phase == "Succeeded" || phase == "Failed") ended_.insert(id);
    }
  }

  bool has_read_any() const { return !first_; }

 private:
  void read_pod(const Json& pod, std::string& last_stamp) {
    std::vector<std::string> words = {"logs", "pod/" + member_text(pod, {"metadata", "name"}), "--timestamps",
                                      "--container=" + member_text(container_status(pod), {"name"})};
    if (request_.follow) words.emplace_back("--follow");
    if (request_.tail && last_stamp.empty() && (first_ || !request_.follow)) {
      words.push_back(fmt::format("--tail={}", *request_.tail));
    }
    // The server rounds this down to the second.
    if (!last_stamp.empty()) words.push_back("--since-time=" + last_stamp);
    const std::string seen = last_stamp;
    std::string pending;
    ClientCall call = kubectl_.call(words);
    call.on_output = [&](std::string_view piece) {
      pending += piece;
      size_t start = 0;
      for (size_t end = 0; (end = pending.find('\n', start)) != std::string::npos; start = end + 1) {
        const size_t space = std::min(pending.find(' ', start), end);
        const std::string stamp = pending.substr(start, space - start);
        if (stamp <= seen || !stamp.starts_with('2')) continue;
        last_stamp = std::max(last_stamp, stamp);
        sink_(std::string_view(pending).substr(space + 1, end - space));
      }
      pending.erase(0, start);
    };
    const ClientResult result = run_client(call);
    if (!pending.empty()) call.on_output("\n");
    first_ = false;
    // While we follow, pods go and streams break; the next round takes up where this one stopped.
    if (result.status != 0 && (!request_.follow || is_denied(result))) fail("{}", result.message());
  }

  const Kubectl& kubectl_;
  const LogRequest& request_;
  const TextSink& sink_;
  // By pod. RFC 3339 of one width, so text order is time order.
  std::map<std::string, std::string> last_stamps_;
  std::set<std::string> ended_;
  bool first_ = true;
};

bool offers(const Json& node, const char* resource) {
  return member_count(node, {"status", "allocatable", resource}) > 0;
}

// False if the user may not list the nodes.
bool any_node(const Kubectl& kubectl, bool (*test)(const Json& node)) {
  return kubectl.may("list", "nodes") && std::ranges::any_of(kubectl.list("nodes"), test);
}

// The name that the nodes offer Trainium chips by.
const char* find_neuron_resource(const Kubectl& kubectl) {
  const auto has_only_devices = [](const Json& node) {
    return offers(node, kNeuronDeviceResource) && !offers(node, kNeuronResource);
  };
  return any_node(kubectl, has_only_devices) ? kNeuronDeviceResource : kNeuronResource;
}

// A pod that does not ask for EFA cannot see that its node has it.
void warn_of_unused_efa(const Kubectl& kubectl, const Submission& submission,
                        const KubernetesSettings& settings) {
  if (submission.cluster.instance.is_unlisted && submission.nodes > 1 && submission.accelerators > 0 &&
      !settings.resources.contains(kEfaResource) &&
      any_node(kubectl, [](const Json& node) { return offers(node, kEfaResource); }))
    print_warning("the nodes have EFA, which the pods use only if instance_type names their type");
}

void diagnose_nodes(const Kubectl& kubectl, const Instance& instance, std::vector<Finding>& findings) {
  if (!kubectl.may("list", "nodes")) return;
  const std::vector<Json> nodes = kubectl.list("nodes");
  const auto report = [&](const char* resource, const char* plugin) {
    const int64_t count =
        std::ranges::count_if(nodes, [&](const Json& node) { return offers(node, resource); });
    findings.push_back(
        {count > 0 ? Level::kOk : Level::kWarning,
         fmt::format("{} of {} nodes offer {}", count, nodes.size(), resource),
         count > 0 ? ""
                   : fmt::format("add such nodes and the {} device plugin, or name the right instance_type",
                                 plugin)});
  };
  if (instance.chip == Chip::kGpu || instance.is_unlisted) report(kGpuResource, "NVIDIA");
  if (instance.chip == Chip::kTrainium) report(find_neuron_resource(kubectl), "Neuron");
  if (instance.efa_devices > 0) report(kEfaResource, "EFA");
}

void diagnose_cluster(const ClusterSpec& cluster, std::vector<Finding>& findings) {
  const KubernetesSettings settings = kubernetes_settings(cluster);
  const Kubectl kubectl = pinned_kubectl(settings);
  const bool has_kubeflow = kubectl.serves("kubeflow.org/v1", "pytorchjobs");
  findings.push_back({Level::kOk, fmt::format("the cluster of the context {} answers", kubectl.context)});
  const std::string kind = choose_kind(kubectl, settings);
  if (kind == "TrainJob" && !settings.auto_resume) {
    const bool has_trainer = kubectl.serves(kTrainerVersion, "trainjobs");
    findings.push_back({has_trainer ? Level::kOk : Level::kProblem,
                        fmt::format("Kubeflow's TrainJob is {}installed", has_trainer ? "" : "not "),
                        has_trainer ? "" : "install Kubeflow Trainer"});
  } else if (has_kubeflow) {
    findings.push_back({Level::kOk, "Kubeflow's PyTorchJob is installed"});
  } else {
    const bool is_needed = settings.kind == "PyTorchJob" || settings.auto_resume;
    findings.push_back({is_needed ? Level::kProblem : Level::kOk,
                        is_needed ? "Kubeflow's PyTorchJob is not installed"
                                  : "Kubeflow's PyTorchJob is not installed, so jobs run as Indexed Jobs",
                        is_needed ? "install Kubeflow's training operator, version 1" : ""});
  }
  std::vector<std::string> needed = {kPyTorchJobs, "configmaps", "secrets"};
  if (!has_kubeflow || settings.kind == "Job") needed = {kBatchJobs, "configmaps", "secrets", "services"};
  if (kind == "TrainJob") needed = {kTrainJobs, kTrainingRuntimes, "configmaps", "secrets"};
  std::erase_if(needed, [&](const std::string& resource) { return kubectl.may("create", resource); });
  if (needed.empty()) {
    findings.push_back({Level::kOk, fmt::format("you may create jobs in the namespace {}", kubectl.space)});
  } else {
    findings.push_back(
        {needed == std::vector<std::string>{"secrets"} ? Level::kWarning : Level::kProblem,
         fmt::format("you may not create {} in the namespace {}", fmt::join(needed, ", "), kubectl.space),
         "ask the cluster's administrator for that role, or set cluster.namespace"});
  }
  for (const Json& volume : settings.volumes) {
    const std::string claim = member_text(volume, {"persistentVolumeClaim", "claimName"});
    if (claim.empty() || !kubectl.may("get", "persistentvolumeclaims")) continue;
    const bool exists = kubectl.find("persistentvolumeclaims", claim).has_value();
    findings.push_back(
        {exists ? Level::kOk : Level::kProblem,
         fmt::format("the claim {} {}", claim, exists ? "exists" : "does not exist"),
         exists ? "" : fmt::format("`kubectl get pvc -n {}` lists the claims", kubectl.space)});
  }
  diagnose_nodes(kubectl, cluster.instance, findings);
}

class Kubernetes : public Backend {
 public:
  void check(Submission& submission, Problems& problems, std::vector<std::string>& warnings) const override {
    check_kubernetes(submission, problems, warnings);
  }

  void inspect(Submission& submission, bool dry_run) const override {
    if (dry_run) return;
    const KubernetesSettings settings = kubernetes_settings(submission.cluster);
    const Kubectl kubectl = pinned_kubectl(settings);
    const bool has_kubeflow = kubectl.serves("kubeflow.org/v1", "pytorchjobs");
    if (!has_kubeflow &&
        (settings.kind == "PyTorchJob" || settings.auto_resume || settings.restart_policy == "Always")) {
      refuse(
          "this cluster has no PyTorchJob, which {} needs; install Kubeflow's training operator, or "
          "drop that",
          settings.auto_resume            ? "auto-resume"
          : settings.kind == "PyTorchJob" ? "cluster.kind"
                                          : "restartPolicy=Always");
    }
    if (settings.kind == "TrainJob" && !kubectl.serves(kTrainerVersion, "trainjobs"))
      refuse("this cluster has no TrainJob; install Kubeflow Trainer, or drop cluster.kind");
    std::string kind = choose_kind(kubectl, settings);
    if (kind == "TrainJob" &&
        kubernetes_job_name(submission.name).size() > longest_train_job_name(submission))
      kind = "Job";
    submission.facts = {{Facts::kContext, kubectl.context},
                        {Facts::kNamespace, kubectl.space},
                        {Facts::kKind, kind},
                        {Facts::kManagedQueue, find_managed_queue(kubectl, settings)}};
    if (submission.cluster.instance.chip == Chip::kTrainium)
      submission.facts[Facts::kNeuronName] = find_neuron_resource(kubectl);
    warn_of_unused_efa(kubectl, submission, settings);
    if (const auto earlier = find_earlier_job(kubectl, kubernetes_job_name(submission.name))) {
      submission.facts["replaces"] = {{"resource", earlier->resource()},
                                      {"id", earlier->label(kSubmissionLabel)}};
    }
  }

  std::vector<SubmissionFile> render(const Submission& submission) const override {
    KubernetesObjects objects = render_kubernetes(submission);
    if (!objects.runtime.is_null()) objects.dependents.push_back(objects.runtime);
    objects.dependents.push_back(objects.job);
    std::string text;
    for (const Json& object : objects.dependents)
      text += (text.empty() ? "" : "---\n") + to_yaml(object, YamlReader::kAny);
    return {{"kubernetes.yaml", text}};
  }

  // The job comes first, so that it owns the rest from their creation on, and no Secret can be left behind.
  Receipt submit(const Submission& submission, const SecretValues& secrets) const override {
    const Kubectl kubectl = kubectl_for(submission.facts);
    KubernetesObjects objects = render_kubernetes(submission, secrets);
    Secrets masks;
    for (const auto& [name, value] : secrets) {
      if (!can_travel(value)) refuse("the secret {} is not UTF-8 text, so Kubernetes cannot carry it", name);
      masks.add(value);
    }
    try_pod(kubectl, objects.sample_pod);
    if (const Json& earlier = member(submission.facts, {"replaces"}); !earlier.is_null()) {
      for (SubmissionRecord& record : list_records()) {
        if (earlier["id"] == record.id) current_status(record);  // Its record keeps how it ended.
      }
      remove(kubectl, earlier["resource"], earlier["id"]);
    }
    const TrainingResource job = create_job(kubectl, objects);
    std::string documents;
    for (Json& object : objects.dependents) {
      object["metadata"]["ownerReferences"].push_back(job.owner_reference());
      documents += json_text(object) + "\n";
    }
    const ClientResult result = kubectl.run({"create", "--filename=-"}, documents);
    if (result.status != 0) {
      const bool withdrawn = kubectl.run({"delete", job.resource() + "/" + job.name()}).status == 0;
      fail("kubectl failed: {}\n{}", masks.mask(result.message()),
           withdrawn ? "The job was withdrawn."
                     : fmt::format("The job {} cannot start; delete it.", job.name()));
    }
    return {job.name(),
            {{Facts::kContext, kubectl.context},
             {Facts::kNamespace, kubectl.space},
             {"resource", job.resource()}}};
  }

  SubmissionStatus status(const SubmissionRecord& record) const override {
    const std::optional<TrainingResource> job = find(record);
    if (!job) return {SubmissionState::kUnknown, "the job has been deleted from the cluster"};
    return kubernetes_status(*job, list_pods(kubectl_for(record.receipt.handle), *job));
  }

  void logs(const SubmissionRecord& record, const LogRequest& request, const TextSink& sink) const override {
    const Kubectl kubectl = kubectl_for(record.receipt.handle);
    LogReader reader(kubectl, request, sink);
    while (const std::optional<TrainingResource> job = find(record)) {
      const std::vector<Json> pods = list_pods(kubectl, *job);
      const SubmissionStatus now = kubernetes_status(*job, pods);
      if (request.follow && now.state != SubmissionState::kRunning && !has_ended(now.state)) {
        show_status(fmt::format("{}: {}", state_name(now.state), now.detail));
      } else {
        clear_status();
      }
      reader.read(pods);
      if (!request.follow || has_ended(now.state)) return;
      std::this_thread::sleep_for(kPollPause);
    }
    if (!reader.has_read_any()) {
      fail("the job {} has been deleted, and its pods' logs with it; the run's folder keeps its own",
           record.receipt.scheduler_id);
    }
  }

  void cancel(const SubmissionRecord& record) const override {
    remove(kubectl_for(record.receipt.handle), record.receipt.handle.at("resource"), record.id);
    note_cancelled(record.id);
  }

  std::vector<Finding> diagnose(const ClusterSpec& cluster) const override {
    if (!find_program("kubectl")) return {{Level::kProblem, "kubectl is not on PATH", "install kubectl"}};
    std::vector<Finding> findings = {{Level::kOk, "kubectl is installed"}};
    try {
      diagnose_cluster(cluster, findings);
    } catch (const InputError& error) {
      findings.push_back({Level::kProblem, error.what(), "mend the cluster's keys"});
    } catch (const std::runtime_error& error) {
      findings.push_back({Level::kProblem, error.what(),
                          "check `kubectl config get-contexts` and your credentials; on HyperPod, run "
                          "`braise connect-cluster --cluster-name NAME`"});
    }
    return findings;
  }

  void enter_node(Submission& submission) const override { enter_pod(submission); }

  int leave_node(const Submission& submission, int status, const std::string& /*cause*/) const override {
    leave_pod(submission);
    return status == kExitStopped ? kPodStopped : status;
  }

 private:
  // By label, so that a later job of the same name is never hit. Its pods get TERM and their grace period.
  static void remove(const Kubectl& kubectl, const std::string& resource, const std::string& id) {
    kubectl.output({"delete", resource, fmt::format("--selector={}={}", kSubmissionLabel, id)});
  }

  static std::optional<TrainingResource> find(const SubmissionRecord& record) {
    const Receipt& receipt = record.receipt;
    const TrainingResource job{kubectl_for(receipt.handle)
                                   .find(receipt.handle.at("resource"), receipt.scheduler_id)
                                   .value_or(Json())};
    return job.label(kSubmissionLabel) == record.id ? std::optional(job) : std::nullopt;
  }
};

}  // namespace

std::unique_ptr<Backend> kubernetes_backend() {
  return std::make_unique<Kubernetes>();
}

}  // namespace braise
