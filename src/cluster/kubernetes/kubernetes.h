// What the Kubernetes back end does without kubectl: settings, manifests, checks, and work in a pod.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/error.h"
#include "cluster/submission.h"

namespace braise {

// Where a pod finds node_files().
inline constexpr const char* kPodLaunchFolder = "/etc/braise";

inline constexpr const char* kAutoResumeAnnotation = "sagemaker.amazonaws.com/enable-job-auto-resume";
inline constexpr const char* kMaxRetryAnnotation = "sagemaker.amazonaws.com/job-max-retry-count";

using TextMap = std::map<std::string, std::string>;

// The keys of cluster=k8s, checked. docs/kubernetes.md says what each means. The Json members are in the form
// that a pod's spec takes, and empty where nothing is asked for.
struct KubernetesSettings {
  std::string context;
  std::string space;       // The namespace.
  std::string kind;        // auto, PyTorchJob, TrainJob or Job
  std::string clean_pods;  // Of a PyTorchJob that has ended.
  std::string pull_policy;
  std::string restart_policy;
  int64_t max_retry = 0;
  int64_t grace_seconds = 0;  // 0: it is chosen by the kind of work.
  int64_t deadline_seconds = 0;
  bool auto_resume = false;

  std::string scheduler;  // auto, SageMaker, Kueue or None
  std::string priority;   // Its meaning depends on the scheduler.
  std::string priority_class;
  TextMap labels;
  TextMap annotations;

  std::string service_account;
  std::vector<std::string> pull_secrets;
  std::vector<std::string> environment_secrets;
  bool host_network = false;
  TextMap resources;
  TextMap node_selector;
  Json node_affinity;
  Json tolerations;
  Json security_context;
  Json volumes;
  Json mounts;
  std::vector<std::string> lasting_folders;  // The mounts of claims and host paths that can be written.
};

KubernetesSettings read_kubernetes_settings(const ClusterSpec& cluster, Problems& problems);

// Refuses mistakes.
KubernetesSettings kubernetes_settings(const ClusterSpec& cluster);

// The status with which a pod says that it saved and wants to be replaced. Kubeflow replaces a pod only from
// 128 up.
inline constexpr int kPodStopped = 143;

// Submission::facts. With none, as in a dry run, the job is a PyTorchJob unless the settings say otherwise.
struct KubernetesFacts {
  static constexpr const char* kContext = "context";
  static constexpr const char* kNamespace = "namespace";
  static constexpr const char* kKind = "kind";
  static constexpr const char* kNeuronName = "neuron_resource";
  static constexpr const char* kManagedQueue = "managed_queue";
};

struct KubernetesObjects {
  Json job;                      // A PyTorchJob, a TrainJob or an Indexed Job.
  std::vector<Json> dependents;  // The ConfigMap, and a Job's Service. They end with the job.
  Json runtime;                  // A TrainJob's TrainingRuntime, which must exist first. Otherwise null.
  Json sample_pod;               // For a trial on the server, which checks a Pod more strictly than a job.
};

// With `secrets`, the dependents include their Secret, so never write that result to a file.
KubernetesObjects render_kubernetes(const Submission& submission, const SecretValues& secrets = {});

// JobSet refuses a name that leaves its pods' too long, and the TrainJob would then wait for ever.
size_t longest_train_job_name(const Submission& submission);

// Backend::check().
void check_kubernetes(Submission& submission, Problems& problems, std::vector<std::string>& warnings);

// Kubernetes carries only UTF-8, and no process can be given a NUL.
bool can_travel(const std::string& text);

// Sends a recipe's downloads to its volume, if any, and counts this start there. Killed pods are replaced
// without limit, so this throws LastingFailure if too many in a row have not reached leave_pod().
void enter_pod(const Submission& submission);
void leave_pod(const Submission& submission);

}  // namespace braise
