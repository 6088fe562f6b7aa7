// What can be checked of a Kubernetes job without the cluster: image, volumes and texts.
#include <algorithm>

#include "base/folders.h"
#include "base/strings.h"
#include "cluster/kubernetes/kubectl.h"
#include "cluster/kubernetes/kubernetes.h"
#include "recipe/buckets.h"
#include "recipe/keys/keys.h"

namespace braise {
namespace {

constexpr size_t kMaxConfigMapBytes = size_t{1} << 20;

// A relative path starts in `work_dir`.
bool is_mounted(const std::string& path, const std::string& work_dir,
                const std::vector<std::string>& mounts) {
  return std::ranges::any_of(mounts,
                             [&](const auto& mount) { return lies_under(fs::path(work_dir) / path, mount); });
}

void check_paths(Submission& submission, const KubernetesSettings& settings,
                 std::vector<std::string>& warnings) {
  const std::vector<std::string>& lasting = settings.lasting_folders;
  if (submission.kind == Workload::Kind::kRecipe && !lasting.empty()) {
    submission.work_dir = lasting.front();
    // Token shards go under base_results_dir. On a volume, one pod prepares them for all, and for good.
    Json& results = submission.configuration["base_results_dir"];
    if (!is_mounted(results, submission.work_dir, lasting)) results = lasting.front() + "/results";
  }
  std::vector<std::string> mounted;
  for (const Json& mount : settings.mounts) mounted.push_back(mount["mountPath"]);
  for (const NamedPath& named : submission.paths) {
    // A bucket of checkpoints gets the exports and the metrics too.
    if (named.key == "base_results_dir" ||
        is_in_bucket(submission.configuration, named.key == kRunDirKey ? kCheckpointDirKey : named.key))
      continue;
    if (is_mounted(named.path, submission.work_dir, named.output ? lasting : mounted)) {
      const fs::path in_pod = (fs::path(submission.work_dir) / named.path).lexically_normal();
      if (!named.output && is_present(named.path) && !is_present(in_pod))
        warnings.push_back(
            fmt::format("the pods look for {} in {} on their volume, and see no file of this machine; copy "
                        "it there first",
                        named.key, in_pod.string()));
      continue;
    }
    warnings.push_back(
        named.output
            ? fmt::format("{} is {}, which is on no volume that the pods can write, so all that is saved "
                          "there IS LOST when they end. Put it under a mountPath of "
                          "cluster.persistent_volume_claims",
                          named.key, named.path)
            : fmt::format("{} needs {}, which is on none of the pods' volumes, so the image must hold it",
                          named.key, named.path));
  }
}

// The key that names the folder of the checkpoints. The Neuron trainer saves beside its logs.
const char* find_saves_key(const Submission& submission) {
  const auto is_named = [&](const char* key) {
    return std::ranges::count(submission.paths, key, &NamedPath::key) > 0;
  };
  if (is_named(kCheckpointDirKey) || is_in_bucket(submission.configuration, kCheckpointDirKey))
    return kCheckpointDirKey;
  return submission.kind == Workload::Kind::kCommand && is_named(kLogDirKey) ? kLogDirKey : kRunDirKey;
}

bool keeps_results(const Submission& submission, const std::string& saves_key,
                   const std::vector<std::string>& lasting) {
  if (submission.kind == Workload::Kind::kCommand) {
    const std::string& folder = submission.checkpoint_folder;
    return folder.find("://") != std::string::npos || is_mounted(folder, "", lasting);
  }
  const bool exports =
      value_at(submission.configuration, "recipes.exp_manager.export_full_model.save_last") != false;
  const auto keeps = [&](const std::string& key) {
    return is_in_bucket(submission.configuration, key) ||
           std::ranges::any_of(submission.paths, [&](const NamedPath& named) {
             return named.key == key && is_mounted(named.path, submission.work_dir, lasting);
           });
  };
  return keeps(saves_key) || (exports && keeps(kFinalExportKey));
}

// Adds a need if the job would be paid for, succeed, and leave nothing behind.
void check_results_are_kept(Submission& submission, const KubernetesSettings& settings) {
  const char* saves_key = find_saves_key(submission);
  if (!submission.must_keep_results || keeps_results(submission, saves_key, settings.lasting_folders)) return;
  const bool is_recipe = submission.kind == Workload::Kind::kRecipe;
  submission.needs.push_back(
      {settings.lasting_folders.empty() ? "cluster.persistent_volume_claims" : saves_key,
       fmt::format("the checkpoints and the model would be lost with the pods. Put {} under a mountPath of "
                   "cluster.persistent_volume_claims, or give {} an s3:// address. For a trial that keeps "
                   "nothing, add the override exp_manager.{}=false",
                   saves_key, kCheckpointDirKey,
                   is_recipe ? "export_full_model.save_last" : "create_checkpoint_callback")});
  // No pod starts while one of its claims is missing, so even files that are applied by hand lose nothing.
  Json& claims = submission.cluster.settings["persistent_volume_claims"];
  if (!claims.is_array()) claims = Json::array();
  claims.push_back({{"claimName", "placeholder-for-results"}, {"mountPath", "/placeholder-for-results"}});
}

void check_texts(const Submission& submission, Problems& problems) {
  for (const auto& [name, value] : submission.environment) {
    if (!can_travel(value))
      problems.add("env_vars.{} is not UTF-8 text, so Kubernetes cannot carry it", name);
  }
  size_t bytes = 0;
  for (const SubmissionFile& file : node_files(submission)) {
    bytes += file.text.size();
    if (!can_travel(file.text))
      problems.add("{} is not UTF-8 text, so Kubernetes cannot carry it", file.name);
  }
  if (bytes > kMaxConfigMapBytes) {
    problems.add(
        "the launch files take {}, and a ConfigMap holds 1 MiB; move the long values to a file on a volume",
        format_bytes(static_cast<int64_t>(bytes)));
  }
}

}  // namespace

size_t longest_train_job_name(const Submission& submission) {
  constexpr size_t kWithLastNode = 49;
  return kWithLastNode - std::to_string(submission.nodes - 1).size();
}

void check_kubernetes(Submission& submission, Problems& problems, std::vector<std::string>& warnings) {
  const KubernetesSettings settings = read_kubernetes_settings(submission.cluster, problems);
  const std::string& image = submission.cluster.container;
  if (image.empty()) {
    stand_in_for_image(submission, "container is not set, and a pod needs an image; add container=IMAGE");
  } else if (image.ends_with(".sqsh") || image.find_first_of(" \t\r\n") != std::string::npos) {
    problems.add("container is '{}', but Kubernetes needs an image in a registry, as in HOST/NAME:TAG",
                 image);
  }
  if (const size_t longest = longest_train_job_name(submission);
      settings.kind == "TrainJob" && kubernetes_job_name(submission.name).size() > longest)
    problems.add("a TrainJob's name has at most {} characters; shorten run.name", longest);
  // A namespace holds one job of a name, which is what `singleton` asks for.
  if (!submission.cluster.dependency.empty() && submission.cluster.dependency != "singleton") {
    problems.add("run.dependency is set, but Kubernetes cannot make a job wait for another; set it to null");
  }
  if (settings.restart_policy == "Always") {
    warnings.emplace_back(
        "under restartPolicy Always, a job that has finished starts again, until it is cancelled");
  }
  if (settings.auto_resume && !settings.space.empty() && settings.space != "kubeflow" &&
      settings.space.find("hyperpod") == std::string::npos) {
    warnings.emplace_back(
        "HyperPod resumes jobs only in the namespace kubeflow and in those named hyperpod...");
  }
  check_paths(submission, settings, warnings);
  check_results_are_kept(submission, settings);
  check_texts(submission, problems);
}

bool can_travel(const std::string& text) {
  return find_invalid_utf8(text) == std::string::npos && text.find('\0') == std::string::npos;
}

}  // namespace braise
