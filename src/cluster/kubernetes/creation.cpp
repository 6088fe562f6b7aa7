// Creates a job at the pace of Kubeflow Trainer, which finds things by name and through a cache.
#include "cluster/kubernetes/creation.h"

#include <chrono>
#include <thread>

#include "base/strings.h"
#include "base/terminal.h"

namespace braise {
namespace {

constexpr auto kPatience = std::chrono::seconds(30);
constexpr auto kRetryPause = std::chrono::milliseconds(500);

bool holds_in_time(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(kRetryPause);
  }
  return true;
}

// What a deleted TrainJob owned goes a moment later. A new one of its name would adopt that, and could report
// the old job's success without ever running. A kind that the user may not read counts as gone.
void wait_for_leftovers(const Kubectl& kubectl, const std::string& name) {
  for (const std::string& leftover :
       {"jobsets.jobset.x-k8s.io/" + name, fmt::format("{}/{}-{}-0", kBatchJobs, name, kTrainerContainerName),
        fmt::format("configmaps/{}-runtime-snapshot", name)}) {
    const auto is_gone = [&] {
      return trimmed(kubectl.run({"get", leftover, "--ignore-not-found", "--output=name"}).output).empty();
    };
    if (!holds_in_time(is_gone))
      refuse(
          "the TrainJob would take {} in the namespace {} for its own; delete that, or pick another run name",
          leftover, kubectl.space);
  }
}

// The webhook's cache may not yet have the new runtime, or may still have the old job's copy of one.
bool is_too_early(const ClientResult& result) {
  return result.status != 0 &&
         (result.errors.find("must be created before the TrainJob is created") != std::string::npos ||
          result.errors.find("unable to get runtime snapshot") != std::string::npos);
}

Json create_object(const Kubectl& kubectl, const Json& object) {
  ClientResult result;
  holds_in_time([&] {
    result = kubectl.run({"create", "--filename=-", "--output=json"}, json_text(object));
    return !is_too_early(result);
  });
  if (result.status != 0) fail("kubectl failed: {}", result.message());
  return parse_json(result.output, "kubectl's answer");
}

}  // namespace

// A TrainJob is refused until its runtime exists, so that is made first and is owned afterwards.
TrainingResource create_job(const Kubectl& kubectl, const KubernetesObjects& objects) {
  if (objects.runtime.is_null()) return {create_object(kubectl, objects.job)};
  wait_for_leftovers(kubectl, member_text(objects.job, {"metadata", "name"}));
  const std::string runtime = fmt::format(
      "{}/{}", kTrainingRuntimes, member_text(create_object(kubectl, objects.runtime), {"metadata", "name"}));
  try {
    const TrainingResource job{create_object(kubectl, objects.job)};
    const Json patch = {{"metadata", {{"ownerReferences", Json::array({job.owner_reference()})}}}};
    if (kubectl.run({"patch", runtime, "--type=merge", "--patch=" + json_text(patch)}).status != 0)
      print_warning(fmt::format("{} will outlast the job; delete it then", runtime));
    return job;
  } catch (const std::runtime_error&) {
    kubectl.run({"delete", runtime, "--wait=false"});
    throw;
  }
}

}  // namespace braise
