// Builds kubectl's command lines, and derives a job's state from its conditions and pods.
#include "cluster/kubernetes/kubectl.h"

#include <algorithm>
#include <charconv>
#include <csignal>

#include "base/error.h"
#include "base/hash.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "hydra/scalars.h"

namespace braise {
namespace {

// Kubeflow names a pod's Service NAME-worker-INDEX, which must stay within 63 characters.
constexpr size_t kLongestJobName = 50;

const Json kAbsent;

bool tracing = false;

std::vector<Json> items_of(const std::string& answer) {
  const Json list = parse_json(answer, "kubectl's answer");
  const Json& items = member(list, {"items"});
  return {items.begin(), items.end()};
}

const Json& true_condition(const Json& object, std::string_view type) {
  for (const Json& condition : member(object, {"status", "conditions"})) {
    if (member_text(condition, {"type"}) == type && member(condition, {"status"}) == "True") return condition;
  }
  return kAbsent;
}

std::string reason_and_message(const Json& cause) {
  const std::string reason = member_text(cause, {"reason"});
  const std::string message = trimmed(member_text(cause, {"message"}));
  return reason.empty() || message.empty() ? reason + message : reason + ": " + message;
}

// Empty unless the scheduler or the kubelet is holding the pod back.
std::string why_pod_waits(const Json& pod) {
  std::string why = reason_and_message(member(container_status(pod), {"state", "waiting"}));
  for (const Json& condition : member(pod, {"status", "conditions"})) {
    if (member(condition, {"type"}) == "PodScheduled" && member(condition, {"status"}) == "False") {
      why = reason_and_message(condition);
    }
  }
  return why.empty() ? "" : fmt::format("{}: {}", member_text(pod, {"metadata", "name"}), why);
}

// The pod that failed first, which is likely the cause of the others' failures. One that was only told to
// stop comes last.
void describe_failure(const std::vector<Json>& pods, SubmissionStatus& status) {
  std::optional<std::pair<bool, std::string>> first;
  std::string cause;
  for (const Json& pod : pods) {
    const Json& container = container_status(pod);
    const Json& now = member(container, {"state", "terminated"});
    const Json& end = now.is_null() ? member(container, {"lastState", "terminated"}) : now;
    const int code = static_cast<int>(member_count(end, {"exitCode"}));
    const std::pair order(code == 128 + SIGTERM, member_text(end, {"finishedAt"}));
    if (code == 0 || (first && *first <= order)) continue;
    first = order;
    status.exit_status = code;
    std::string words = trimmed(member_text(end, {"message"}));  // The end of its log.
    const size_t error = words.rfind("error: ");
    words.erase(0, error != std::string::npos ? error : words.rfind('\n') + 1);
    cause = fmt::format("{} ended with status {} ({}){}{}", member_text(pod, {"metadata", "name"}), code,
                        member_text(end, {"reason"}), words.empty() ? "" : ": ", words);
  }
  if (!cause.empty()) status.detail = cause;
}

// Before 1.8, Kubeflow calls a job Restarting for ever when a pod has ended in a way that it will not retry.
bool is_given_up(const TrainingResource& job, const std::vector<Json>& pods) {
  return member(job.object, {"spec", "pytorchReplicaSpecs", "Worker", "restartPolicy"}) == "ExitCode" &&
         std::ranges::any_of(pods, [](const Json& pod) {
           const int64_t code = member_count(container_status(pod), {"state", "terminated", "exitCode"});
           return member(pod, {"status", "phase"}) == "Failed" && code > 0 && code < 128 &&
                  member(pod, {"metadata", "deletionTimestamp"}).is_null();
         });
}

}  // namespace

const Json& member(const Json& object, std::initializer_list<std::string_view> path) {
  const Json* value = &object;
  for (const std::string_view key : path) {
    const auto found = value->find(key);
    if (found == value->end()) return kAbsent;
    value = &*found;
  }
  return *value;
}

std::string member_text(const Json& object, std::initializer_list<std::string_view> path) {
  const Json& value = member(object, path);
  return value.is_string() ? value.get<std::string>() : "";
}

int64_t member_count(const Json& object, std::initializer_list<std::string_view> path) {
  if (const Json& value = member(object, path); value.is_number()) return value.get<int64_t>();
  const std::string text = member_text(object, path);
  int64_t count = 0;
  std::from_chars(text.data(), text.data() + text.size(), count);
  return text.ends_with('k') ? count * 1000 : count;
}

bool is_dns_label(std::string_view name) {
  return !name.empty() && name.size() <= 63 && name.front() != '-' && name.back() != '-' &&
         has_only(name, "-") && name == lower_case(name);
}

bool is_dns_subdomain(std::string_view name) {
  return !name.empty() && name.size() <= 253 && !name.ends_with('.') &&
         std::ranges::all_of(split(name, '.'), is_dns_label);
}

std::string kubernetes_job_name(std::string_view run_name) {
  std::string name = keep_only(lower_case(run_name), "", '-');
  name.erase(0, name.find_first_not_of('-'));
  if (name.empty() || name[0] < 'a') name.insert(0, "job-");
  // Where more than punctuation and case is lost, a hash keeps two runs apart.
  const bool loses_much = name.size() > kLongestJobName ||
                          std::ranges::any_of(run_name, [](unsigned char letter) { return letter > 127; });
  if (loses_much) name.resize(std::min(name.size(), kLongestJobName - 7));
  name.erase(name.find_last_not_of('-') + 1);
  return loses_much ? name + "-" + hash_hex(run_name).substr(0, 6) : name;
}

void trace_kubectl(bool on) {
  tracing = on;
}

ClientCall Kubectl::call(const std::vector<std::string>& words, std::string input) const {
  ClientCall call{{"kubectl"}, std::move(input)};
  if (!kubeconfig.empty()) call.arguments.push_back("--kubeconfig=" + kubeconfig);
  if (!context.empty()) call.arguments.push_back("--context=" + context);
  if (!space.empty()) call.arguments.push_back("--namespace=" + space);
  call.arguments.insert(call.arguments.end(), words.begin(), words.end());
  if (tracing) print_message("+ " + shell_words(call.arguments));
  return call;
}

ClientResult Kubectl::run(const std::vector<std::string>& words, std::string input) const {
  return run_client(call(words, std::move(input)));
}

std::string Kubectl::output(const std::vector<std::string>& words, std::string input) const {
  return client_output(call(words, std::move(input)));
}

std::vector<Json> Kubectl::list(const std::string& resource, const std::vector<std::string>& more) const {
  std::vector<std::string> words = {"get", resource, "--output=json"};
  words.insert(words.end(), more.begin(), more.end());
  return items_of(output(words));
}

std::optional<Json> Kubectl::find(const std::string& resource, const std::string& name) const {
  const std::string answer = output({"get", resource + "/" + name, "--output=json", "--ignore-not-found"});
  if (trimmed(answer).empty()) return std::nullopt;
  return parse_json(answer, "kubectl's answer");
}

bool Kubectl::serves(const std::string& group_version, const std::string& plural) const {
  // Unlike `api-resources`, this does not fail over some other group that is broken.
  const ClientResult result = run({"get", "--raw=/apis/" + group_version});
  if (result.status != 0 && result.errors.find("(NotFound)") != std::string::npos) return false;
  if (result.status != 0) fail("kubectl cannot reach the cluster: {}", result.message());
  const Json group = parse_json(result.output, "kubectl's answer");
  const Json& resources = member(group, {"resources"});
  return std::any_of(resources.begin(), resources.end(),
                     [&](const Json& resource) { return member_text(resource, {"name"}) == plural; });
}

bool Kubectl::may(const std::string& verb, const std::string& resource) const {
  return run({"auth", "can-i", verb, resource}).status == 0;
}

void Kubectl::pin_context() {
  const ClientResult result = run({"config", "view", "--minify", "--output=json"});
  if (result.status != 0) return;
  const Json config = parse_json(result.output, "kubectl's answer");
  const Json& contexts = member(config, {"contexts"});
  if (contexts.empty()) return;
  if (context.empty()) context = member_text(contexts.front(), {"name"});
  if (space.empty()) space = member_text(contexts.front(), {"context", "namespace"});
}

bool is_denied(const ClientResult& result) {
  // Quotas and admission rules say "forbidden" too, but only a role's refusal goes on like this.
  return result.errors.find("forbidden: User ") != std::string::npos;
}

std::string managed_queue_stem(const Kubectl& kubectl) {
  const ClientResult result =
      kubectl.run({"get", "namespace/" + kubectl.space, "--output=json", "--ignore-not-found"});
  if (is_denied(result) || (result.status == 0 && trimmed(result.output).empty())) return "";
  if (result.status != 0) fail("kubectl cannot read the namespace: {}", result.message());
  const Json space = parse_json(result.output, "kubectl's answer");
  const Json& labels = member(space, {"metadata", "labels"});
  const std::string id = member_text(labels, {"sagemaker.amazonaws.com/quota-allocation-id"});
  const bool is_managed = member(labels, {"sagemaker.amazonaws.com/sagemaker-managed-queue"}) == "true";
  return is_managed && !id.empty() ? "hyperpod-ns-" + id : "";
}

const Json& TrainingResource::pod_spec() const {
  if (!is_pytorch_job()) return member(object, {"spec", "template", "spec"});
  const Json& replicas = member(object, {"spec", "pytorchReplicaSpecs"});
  return member(replicas, {replicas.contains("Worker") ? "Worker" : "Master", "template", "spec"});
}

Json TrainingResource::owner_reference() const {
  return {{"apiVersion", object["apiVersion"]},
          {"kind", object["kind"]},
          {"name", name()},
          {"uid", object["metadata"]["uid"]}};
}

std::string TrainingResource::state() const {
  // Conditions of one second tie on their time stamps, so they are ranked by meaning.
  for (const char* type : {"Failed", "Succeeded", "Complete", "Suspended", "Restarting", "Running"}) {
    if (!true_condition(object, type).is_null()) return type == std::string("Complete") ? "Succeeded" : type;
  }
  // A TrainJob's Job is active even while its pods wait, which kubernetes_status() finds out from them.
  int64_t running = member_count(object, {"status", "ready"});
  for (const Json& job : member(object, {"status", "jobsStatus"}))
    running += member_count(job, {"active"}) + member_count(job, {"ready"});
  return running > 0 ? "Running" : "Created";
}

std::vector<TrainingResource> list_kubernetes_jobs(const Kubectl& kubectl, const std::string& selector,
                                                   const std::vector<std::string>& more) {
  std::vector<TrainingResource> jobs;
  std::vector<ClientResult> refusals;
  const auto add = [&](const char* resource, const std::string& labels) {
    std::vector<std::string> words = {"get", resource, "--output=json", "--selector=" + labels};
    words.insert(words.end(), more.begin(), more.end());
    const ClientResult result = kubectl.run(words);
    if (is_denied(result)) return refusals.push_back(result);
    if (result.status != 0) fail("kubectl cannot list the jobs: {}", result.message());
    for (Json& object : items_of(result.output)) jobs.push_back({std::move(object)});
  };
  const bool has_kubeflow = kubectl.serves("kubeflow.org/v1", "pytorchjobs");
  if (has_kubeflow) add(kPyTorchJobs, selector);
  const std::string ours = kSubmissionLabel + (selector.empty() ? "" : "," + selector);
  const bool has_trainer = kubectl.serves(kTrainerVersion, "trainjobs");
  if (has_trainer) add(kTrainJobs, ours);
  add(kBatchJobs, ours);
  // A role often covers only the kind that its cluster uses.
  if (std::ssize(refusals) == 1 + int{has_kubeflow} + int{has_trainer})
    fail("kubectl cannot list the jobs: {}", refusals[0].message());
  return jobs;
}

std::vector<Json> list_pods(const Kubectl& kubectl, const TrainingResource& job) {
  const std::string selector = job.is_pytorch_job() ? "training.kubeflow.org/job-name="
                               : job.is_train_job() ? "jobset.sigs.k8s.io/jobset-name="
                                                    : "job-name=";
  std::vector<Json> pods = kubectl.list("pods", {"--selector=" + selector + job.name()});
  // Those of an earlier job of this name may linger.
  std::erase_if(pods, [&](const Json& pod) {
    const std::string submission = member_text(pod, {"metadata", "labels", kSubmissionLabel});
    return !submission.empty() && submission != job.label(kSubmissionLabel);
  });
  std::ranges::sort(pods, {}, [](const Json& pod) {
    return std::tuple(node_of_pod(pod), member_text(pod, {"metadata", "creationTimestamp"}),
                      member_text(pod, {"metadata", "name"}));
  });
  return pods;
}

int64_t node_of_pod(const Json& pod) {
  return member_count(pod, {"metadata", "labels", "training.kubeflow.org/replica-index"}) +
         member_count(pod, {"metadata", "annotations", "batch.kubernetes.io/job-completion-index"});
}

const Json& container_status(const Json& pod) {
  for (const Json& container : member(pod, {"status", "containerStatuses"})) {
    if (is_among(member_text(container, {"name"}), {kContainerName, kTrainerContainerName})) return container;
  }
  return kAbsent;
}

SubmissionStatus kubernetes_status(const TrainingResource& job, const std::vector<Json>& pods) {
  const std::string state = job.state();
  SubmissionStatus status;
  // By node. Kubeflow deletes the pods that it replaces; those go uncounted.
  std::map<int64_t, int64_t> starts;
  std::string waiting;
  for (const Json& pod : pods) {
    const int64_t count = starts[node_of_pod(pod)] +=
        1 + member_count(container_status(pod), {"restartCount"});
    status.restarts = std::max(status.restarts, count - 1);
    if (waiting.empty()) waiting = why_pod_waits(pod);
  }
  if (state == "Succeeded") {
    status.state = SubmissionState::kCompleted;
    status.exit_status = 0;
  } else if (state == "Failed" || (state == "Restarting" && is_given_up(job, pods))) {
    status.state = SubmissionState::kFailed;
    status.detail = reason_and_message(true_condition(job.object, "Failed"));
    if (status.detail.starts_with("DeadlineExceeded")) return status;
    describe_failure(pods, status);
  } else if (state == "Suspended") {
    status.state = SubmissionState::kSuspended;
    const std::string queue = job.label(kQueueLabel);
    if (!queue.empty()) status.detail = "held by Kueue in the queue " + queue;
  } else {
    // Before 2.1, a TrainJob's status does not count its running Jobs.
    const bool runs =
        state == "Running" || (job.is_train_job() && std::ranges::any_of(pods, [](const Json& pod) {
                                 return member(pod, {"status", "phase"}) == "Running";
                               }));
    status.state = runs && waiting.empty() ? SubmissionState::kRunning : SubmissionState::kPending;
    status.detail = pods.empty() && state == "Created" ? "it has no pods yet" : waiting;
  }
  return status;
}

}  // namespace braise
