// Renders a submission as a PyTorchJob, a TrainJob or an Indexed Job, with the objects that it owns.
#include <csignal>
#include <set>

#include "agent/nodes/node_place.h"
#include "cluster/kubernetes/kubectl.h"
#include "cluster/kubernetes/kubernetes.h"

namespace braise {
namespace {

using Kind = Workload::Kind;

constexpr const char* kMasterPort = "29500";

// A pod ends as soon as it has saved, so a long grace period costs Braise's trainer nothing. It covers the
// rest of a step and a node's share of the largest checkpoints. A script may well ignore the signal.
constexpr int64_t kTrainerGraceSeconds = 900;
constexpr int64_t kScriptGraceSeconds = 60;

// In a container's command and variables, the kubelet replaces $(NAME) with a variable and $$ with $.
std::string unexpanded(std::string_view text) {
  std::string escaped;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (rest.starts_with("$(") || rest.starts_with("$$")) escaped += '$';
    escaped += rest[0];
  }
  return escaped;
}

void set_unless_empty(Json& object, const char* key, const Json& value) {
  if (!value.empty() && value != Json("")) object[key] = value;
}

// What each pod asks for, by the name of the resource.
TextMap pod_resources(const Submission& submission, const KubernetesSettings& settings) {
  const Instance& instance = submission.cluster.instance;
  TextMap resources = settings.resources;
  const std::string count = std::to_string(submission.accelerators);
  if (instance.chip != Chip::kTrainium) {
    resources.emplace(kGpuResource, count);
  } else if (!resources.contains(kNeuronResource) && !resources.contains(kNeuronDeviceResource)) {
    resources.emplace(submission.facts.value(KubernetesFacts::kNeuronName, kNeuronResource), count);
  }
  // A pod gets a node's network cards all or none, so one that shares its node leaves them alone.
  if (submission.nodes > 1 && submission.accelerators >= instance.accelerators) {
    resources.emplace(kEfaResource, std::to_string(instance.efa_devices));
  }
  std::erase_if(resources, [](const auto& entry) { return entry.second == "0"; });
  return resources;
}

class Renderer {
 public:
  explicit Renderer(const Submission& submission)
      : submission_(submission),
        settings_(kubernetes_settings(submission.cluster)),
        name_(kubernetes_job_name(submission.name)),
        own_name_(name_ + "-" + submission.id),
        kind_(settings_.kind == "auto" ? fact(KubernetesFacts::kKind) : settings_.kind),
        indexed_(kind_ == "Job" || kind_ == "TrainJob") {}

  KubernetesObjects objects(const SecretValues& secrets) const {
    const Json pod = pod_template();
    KubernetesObjects objects{indexed_ ? indexed_job(pod) : pytorch_job(pod), {config_map()}};
    if (kind_ == "TrainJob") {
      objects.runtime = training_runtime(objects.job["spec"]);
      objects.job = train_job();
    }
    if (kind_ == "Job" && submission_.nodes > 1) objects.dependents.push_back(service());
    if (!secrets.empty()) objects.dependents.push_back(secret(secrets));
    objects.sample_pod = object("v1", "Pod", own_name_);
    objects.sample_pod["metadata"]["labels"] = all_labels();
    objects.sample_pod["spec"] = pod["spec"];
    return objects;
  }

 private:
  std::string fact(const char* name) const { return member_text(submission_.facts, {name}); }

  bool is_governed() const {
    return settings_.scheduler == "SageMaker" || !fact(KubernetesFacts::kManagedQueue).empty();
  }

  TextMap own_labels() const {
    return {{"app", name_},
            {"app.kubernetes.io/managed-by", "braise"},
            {kJobLabel, name_},
            {kSubmissionLabel, submission_.id}};
  }

  // For the job and its pods alike: SageMaker's task governance turns away a pod that names no queue.
  TextMap all_labels() const {
    TextMap labels = settings_.labels;
    labels.merge(own_labels());
    const std::string queue = fact(KubernetesFacts::kManagedQueue);
    if (!queue.empty()) labels.emplace(kQueueLabel, queue);
    if (is_governed() && !settings_.priority.empty()) labels[kWorkloadPriorityLabel] = settings_.priority;
    return labels;
  }

  Json object(const char* version, const char* kind, const std::string& name) const {
    Json metadata = {{"name", name}};
    set_unless_empty(metadata, "namespace",
                     settings_.space.empty() ? fact(KubernetesFacts::kNamespace) : settings_.space);
    metadata["labels"] = own_labels();
    return {{"apiVersion", version}, {"kind", kind}, {"metadata", metadata}};
  }

  Json job_object(const char* version, const char* kind) const {
    Json job = object(version, kind, name_);
    job["metadata"]["labels"] = all_labels();
    set_unless_empty(job["metadata"], "annotations", settings_.annotations);
    return job;
  }

  // A recipe's pod that is stopped from outside has saved and not failed, so even Never replaces it.
  std::string restart_policy() const {
    if (settings_.max_retry == 0 && !settings_.auto_resume) return "Never";
    const bool resumes = submission_.kind == Kind::kRecipe && settings_.restart_policy == "Never";
    return resumes ? "ExitCode" : settings_.restart_policy;
  }

  // Kubernetes counts failures by pod, and one fault takes down every pod of the job.
  int64_t allowed_pod_failures() const { return submission_.nodes * settings_.max_retry; }

  Json pytorch_job(const Json& pod) const {
    const std::string policy = restart_policy();
    Json job = job_object("kubeflow.org/v1", "PyTorchJob");
    // Left alone, the other pods of a failed job would keep their GPUs.
    Json& run = job["spec"]["runPolicy"] = {{"cleanPodPolicy", settings_.clean_pods}};
    // Kubeflow gives up on reaching the limit, not on passing it.
    if (policy == "OnFailure") run["backoffLimit"] = allowed_pod_failures() + 1;
    if (settings_.deadline_seconds > 0) run["activeDeadlineSeconds"] = settings_.deadline_seconds;
    job["spec"]["pytorchReplicaSpecs"]["Worker"] = {
        {"replicas", submission_.nodes}, {"restartPolicy", policy}, {"template", pod}};
    return job;
  }

  Json indexed_job(const Json& pod) const {
    const std::string policy = restart_policy();
    Json job = job_object("batch/v1", "Job");
    Json& spec = job["spec"] = {{"completionMode", "Indexed"},
                                {"completions", submission_.nodes},
                                {"parallelism", submission_.nodes},
                                {"backoffLimit", policy == "Never" ? 0 : allowed_pod_failures()}};
    if (settings_.deadline_seconds > 0) spec["activeDeadlineSeconds"] = settings_.deadline_seconds;
    if (policy != "Never") spec["podFailurePolicy"]["rules"] = failure_rules(policy);
    spec["template"] = pod;
    return job;
  }

  // Kubeflow Trainer makes a JobSet of it. With no framework in mlPolicy, it adds nothing to the pods.
  Json training_runtime(const Json& job_spec) const {
    const Json labels = {{"trainer.kubeflow.org/trainjob-ancestor-step", "trainer"}};
    const Json nodes = {{"name", kTrainerContainerName},
                        {"replicas", 1},
                        {"template", {{"metadata", {{"labels", labels}}}, {"spec", job_spec}}}};
    Json runtime = object(kTrainerVersion, "TrainingRuntime", own_name_);
    runtime["spec"]["mlPolicy"]["numNodes"] = submission_.nodes;
    Json& job_set = runtime["spec"]["template"]["spec"];
    // JobSet would take any Service of the job's name for its own.
    job_set["network"] = {{"enableDNSHostnames", true}, {"subdomain", own_name_}};
    job_set["replicatedJobs"].push_back(nodes);
    return runtime;
  }

  Json train_job() const {
    Json job = job_object(kTrainerVersion, "TrainJob");
    job["spec"]["runtimeRef"] = {
        {"apiGroup", "trainer.kubeflow.org"}, {"kind", "TrainingRuntime"}, {"name", own_name_}};
    return job;
  }

  const char* container_name() const { return kind_ == "TrainJob" ? kTrainerContainerName : kContainerName; }

  std::string first_node() const {
    if (submission_.nodes == 1) return "127.0.0.1";
    if (kind_ == "TrainJob") return fmt::format("{}-{}-0-0.{}", name_, kTrainerContainerName, own_name_);
    return indexed_ ? name_ + "-0." + own_name_ : name_ + "-worker-0";
  }

  // The first rule that matches decides. A failure that matches none counts towards backoffLimit.
  Json failure_rules(const std::string& policy) const {
    const auto on_status = [&](const char* action, const char* relation, const std::vector<int>& statuses) {
      return Json{{"action", action},
                  {"onExitCodes",
                   {{"containerName", container_name()}, {"operator", relation}, {"values", statuses}}}};
    };
    Json rules = Json::array();
    rules.push_back({{"action", "Ignore"},
                     {"onPodConditions", Json::array({{{"type", "DisruptionTarget"}, {"status", "True"}}})}});
    if (submission_.kind == Kind::kRecipe) {
      rules.push_back(on_status("Ignore", "In", {kPodStopped}));
      rules.push_back(on_status("FailJob", "In", {kExitBadInput, kExitLastingFailure}));
    }
    if (policy == "ExitCode") rules.push_back(on_status("FailJob", "NotIn", {128 + SIGKILL, 128 + SIGTERM}));
    return rules;
  }

  Json config_map() const {
    Json map = object("v1", "ConfigMap", own_name_);
    map["immutable"] = true;
    for (const SubmissionFile& file : node_files(submission_)) map["data"][file.name] = file.text;
    return map;
  }

  Json secret(const SecretValues& secrets) const {
    Json secret = object("v1", "Secret", own_name_);
    secret["immutable"] = true;
    secret["stringData"] = secrets;
    return secret;
  }

  // It gives each pod of an Indexed Job a name in the cluster's DNS. Kubeflow makes its own.
  Json service() const {
    Json service = object("v1", "Service", own_name_);
    service["spec"] = {{"clusterIP", "None"},
                       {"publishNotReadyAddresses", true},
                       {"selector", {{kSubmissionLabel, submission_.id}}}};
    return service;
  }

  Json environment() const {
    TextMap plain = submission_.environment;
    plain.insert(submission_.default_environment.begin(), submission_.default_environment.end());
    plain.emplace("MASTER_PORT", kMasterPort);
    plain["NNODES"] = std::to_string(submission_.nodes);
    plain["MASTER_ADDR"] = first_node();
    // Kubeflow's definitions refuse a name that comes twice.
    for (const std::string& name : submission_.secret_names) plain.erase(name);
    Json variables = Json::array();
    for (const auto& [name, value] : plain)
      variables.push_back({{"name", name}, {"value", unexpanded(value)}});
    const char* index = indexed_ ? "metadata.annotations['batch.kubernetes.io/job-completion-index']"
                                 : "metadata.labels['training.kubeflow.org/replica-index']";
    variables.push_back({{"name", "NODE_RANK"}, {"valueFrom", {{"fieldRef", {{"fieldPath", index}}}}}});
    for (const std::string& name : submission_.secret_names) {
      variables.push_back(
          {{"name", name}, {"valueFrom", {{"secretKeyRef", {{"name", own_name_}, {"key", name}}}}}});
    }
    return variables;
  }

  Json container() const {
    std::vector<std::string> command = node_command(submission_, kPodLaunchFolder);
    for (std::string& word : command) word = unexpanded(word);
    Json container = {{"name", container_name()},
                      {"image", submission_.cluster.container},
                      {"imagePullPolicy", settings_.pull_policy},
                      {"command", command},
                      {"env", environment()}};
    for (const std::string& name : settings_.environment_secrets) {
      container["envFrom"].push_back({{"secretRef", {{"name", name}}}});
    }
    const TextMap resources = pod_resources(submission_, settings_);
    if (!resources.empty()) container["resources"] = {{"requests", resources}, {"limits", resources}};
    // RDMA pins memory. Namespaces under the baseline security standard refuse this, so ask only when needed.
    if (resources.contains(kEfaResource) || resources.contains(kNeuronResource) ||
        resources.contains(kNeuronDeviceResource) ||
        (resources.contains(kGpuResource) && submission_.nodes > 1)) {
      container["securityContext"]["capabilities"]["add"].push_back("IPC_LOCK");
    }
    container["volumeMounts"] = settings_.mounts;
    container["volumeMounts"].push_back(
        {{"name", "braise"}, {"mountPath", kPodLaunchFolder}, {"readOnly", true}});
    container["terminationMessagePolicy"] = "FallbackToLogsOnError";  // For `braise status`.
    return container;
  }

  Json pod_template() const {
    const int64_t usual_grace =
        submission_.kind == Kind::kRecipe ? kTrainerGraceSeconds : kScriptGraceSeconds;
    // A Job's failure rules need Never: its controller replaces the pod instead.
    const bool restarts_in_place = !indexed_ && restart_policy() != "ExitCode";
    Json spec = {{"restartPolicy", restarts_in_place ? restart_policy() : "Never"},
                 {"terminationGracePeriodSeconds",
                  settings_.grace_seconds > 0 ? settings_.grace_seconds : usual_grace},
                 {"enableServiceLinks", false}};
    if (kind_ == "Job" && submission_.nodes > 1) spec["subdomain"] = own_name_;
    if (settings_.host_network)
      spec.update({{"hostNetwork", true}, {"dnsPolicy", "ClusterFirstWithHostNet"}});
    set_unless_empty(spec, "serviceAccountName", settings_.service_account);
    set_unless_empty(
        spec, "priorityClassName",
        is_governed() || settings_.priority.empty() ? settings_.priority_class : settings_.priority);
    set_unless_empty(spec, "securityContext", settings_.security_context);
    set_unless_empty(spec, "nodeSelector", settings_.node_selector);
    if (!settings_.node_affinity.empty()) spec["affinity"]["nodeAffinity"] = settings_.node_affinity;
    set_unless_empty(spec, "tolerations", settings_.tolerations);
    // Kubeflow's definitions refuse a repeat here too.
    for (const std::string& name : std::set(settings_.pull_secrets.begin(), settings_.pull_secrets.end()))
      spec["imagePullSecrets"].push_back({{"name", name}});
    spec["containers"].push_back(container());
    spec["volumes"] = settings_.volumes;
    spec["volumes"].push_back(
        {{"name", "braise"}, {"configMap", {{"name", own_name_}, {"defaultMode", 0555}}}});
    return {{"metadata", {{"labels", all_labels()}}}, {"spec", spec}};
  }

  const Submission& submission_;
  KubernetesSettings settings_;
  std::string name_;      // The job's.
  std::string own_name_;  // Of the objects that no other submission shares.
  std::string kind_;      // Empty: a PyTorchJob.
  bool indexed_;          // The pods are a Job's, as a TrainJob's are too.
};

}  // namespace

KubernetesObjects render_kubernetes(const Submission& submission, const SecretValues& secrets) {
  return Renderer(submission).objects(secrets);
}

}  // namespace braise
