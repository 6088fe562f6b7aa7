// Builds the CreateTrainingJob request, and checks it against the service's limits.
#include <algorithm>

#include "base/strings.h"
#include "cluster/sagemaker/sagemaker.h"
#include "formats/aws/opt_ml.h"
#include "recipe/buckets.h"
#include "recipe/keys/keys.h"
#include "text/pattern.h"

namespace braise {
namespace {

constexpr int64_t kMostSeconds = 2'000'000'000;

// The shapes of botocore's service model.
struct Shape {
  size_t longest;
  const char* pattern;
  const char* description;  // Follows "it must be".
};

constexpr Shape kAddress{1024, R"(s3://[a-z0-9][a-z0-9.\-]{1,61}[a-z0-9](/[^\n\r]*)?)",
                         "an address such as s3://bucket/folder"};
constexpr Shape kRole{2048, R"(arn:aws[a-z\-]*:iam::[0-9]{12}:role/[a-zA-Z_0-9+=,.@\-/]+)",
                      "an ARN such as arn:aws:iam::123456789012:role/NAME"};
constexpr Shape kPlan{2048, R"(arn:aws[a-z\-]*:sagemaker:[a-z0-9\-]+:[0-9]{12}:training-plan/[^\n\r]+)",
                      "a training plan's ARN"};
constexpr Shape kImage{255, R"([!-~]+)", "an image's address in ECR"};
constexpr Shape kChannel{64, R"([A-Za-z0-9.\-_]+)", "letters, digits, dots, dashes and underscores"};
constexpr Shape kFileSystem{21, R"(fs-[0-9a-f]{8,})", "an id such as fs-0123456789abcdef0"};
constexpr Shape kFolder{4096, R"(/[^\n\r]*)", "an absolute path on one line"};
constexpr Shape kNetworkId{32, R"([\-0-9a-zA-Z]+)", "letters, digits and dashes"};
constexpr Shape kKmsKey{2048, R"([a-zA-Z0-9:/_\-]+)", "a KMS key's id, alias or ARN"};
constexpr Shape kTagKey{128, R"([\p{L}\p{Z}\p{N}_.:/=+\-@]+)", "letters, digits, spaces and _.:/=+-@"};
constexpr Shape kTagValue{256, R"([\p{L}\p{Z}\p{N}_.:/=+\-@]*)", kTagKey.description};
constexpr Shape kVariable{kSageMakerVariableLength, R"([a-zA-Z_][a-zA-Z0-9_]*)", "a variable's name"};
constexpr Shape kMetricName{255, R"([^\n\r]+)", "one line"};
constexpr Shape kMetricPattern{500, kMetricName.pattern, kMetricName.description};

// Families, then the sizes that the service has of each.
constexpr std::pair<std::string_view, std::string_view> kInstanceTypes[] = {
    {"p4d p4de", "24xlarge"},
    {"p5", "4xlarge 48xlarge"},
    {"p5e p5en p6-b200 p6-b300 trn2", "48xlarge"},
    {"g7e", "2xlarge 4xlarge 8xlarge 12xlarge 24xlarge 48xlarge"},
    {"g5 g6 g6e", "xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge 48xlarge"},
    {"trn1", "2xlarge 32xlarge"},
    {"trn1n", "32xlarge"},
    {"t3", "medium large xlarge 2xlarge"},
    {"m4", "xlarge 2xlarge 4xlarge 10xlarge 16xlarge"},
    {"m5", "large xlarge 2xlarge 4xlarge 12xlarge 24xlarge"},
    {"m6i", "large xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge 32xlarge"},
    {"c4", "xlarge 2xlarge 4xlarge 8xlarge"},
    {"c5 c5n", "xlarge 2xlarge 4xlarge 9xlarge 18xlarge"},
    {"c6i", "xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge 32xlarge"},
    {"r5 r5d", "large xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge"},
    {"m7i c7i r7i", "large xlarge 2xlarge 4xlarge 8xlarge 12xlarge 16xlarge 24xlarge 48xlarge"},
};

bool fits(const std::string& text, const Shape& shape) {
  const std::string whole = fmt::format(R"(\A(?=[^\n]{{0,{}}}\z)(?:{})\z)", shape.longest, shape.pattern);
  return find_invalid_utf8(text) == std::string::npos && Pattern::regex(whole).find(text, 0).has_value();
}

std::string config(const std::string& path) {
  return "sm_jobs_config." + path;
}

std::string argument(const std::string& name) {
  return config("additional_estimator_kwargs." + name);
}

std::string without_last_slashes(std::string text) {
  return text.erase(text.find_last_not_of('/') + 1);
}

std::string output_address(const Submission& submission) {
  // S3 reserves this prefix, so nobody can own the bucket.
  constexpr const char* kUntilFound = "s3://amzn-s3-demo-placeholder-found-when-submitting";
  return ClusterKeys(submission.cluster)
      .text(config("output_path"), submission.facts.value("output_path", kUntilFound));
}

// SageMaker never lets an account use a name twice, so the submission's id is added.
std::string job_name(const Submission& submission, ClusterKeys& keys) {
  constexpr size_t kLongestName = 63;
  std::string name;
  for (const unsigned char letter : keys.text(argument("base_job_name"), submission.name)) {
    const bool is_plain = letter < 0x80 && std::isalnum(letter) != 0;
    if (is_plain || (!name.empty() && name.back() != '-')) name += is_plain ? static_cast<char>(letter) : '-';
  }
  name = name.substr(0, kLongestName - submission.id.size() - 1);
  if (!name.empty() && name.back() != '-') name += '-';
  return name + submission.id;
}

class RequestBuilder {
 public:
  RequestBuilder(const Submission& submission, Problems& problems, std::vector<std::string>& warnings)
      : submission_(submission),
        keys_(submission.cluster, problems),
        problems_(problems),
        warnings_(warnings) {}

  Json build() {
    check_names();
    request_["TrainingJobName"] = job_name(submission_, keys_);
    request_["RoleArn"] = text(argument("role"), kRole, submission_.facts.value("role", ""));
    add_algorithm();
    add_resources();
    add_time_limits();
    add_outputs();
    add_channels();
    add_network();
    add_environment();
    add_tags();
    check_paths();
    return request_;
  }

 private:
  std::string checked(const std::string& path, std::string value, const Shape& shape) {
    if (!fits(value, shape)) {
      keys_.reject(path, "has '{:.100}'; for SageMaker it must be {}, in at most {} characters", value,
                   shape.description, shape.longest);
    }
    return value;
  }

  std::string text(const std::string& path, const Shape& shape, const std::string& fallback = "") {
    return keys_.has(path) ? checked(path, keys_.text(path), shape) : fallback;
  }

  std::string required(const std::string& path, const Shape& shape) {
    if (!keys_.has(path)) keys_.reject(path, "is not set; it must be {}", shape.description);
    return text(path, shape);
  }

  void check_count(const std::string& path, size_t count, size_t most) {
    if (count > most) keys_.reject(path, "has {} entries, and SageMaker takes {}", count, most);
  }

  void copy_text(const std::string& name, const Shape& shape, const char* field) {
    if (keys_.has(argument(name))) request_[Json::json_pointer(field)] = text(argument(name), shape);
  }

  void copy_integer(const std::string& name, int64_t least, int64_t most, const char* field) {
    if (keys_.has(argument(name)))
      request_[Json::json_pointer(field)] = keys_.integer(argument(name), least, least, most);
  }

  void copy_flag(const std::string& name, const char* field) {
    if (keys_.has(argument(name))) request_[Json::json_pointer(field)] = keys_.flag(argument(name), false);
  }

  void check_names() {
    keys_.allow_only("", {"sm_jobs_config", "region"});
    keys_.allow_only("sm_jobs_config",
                     {"output_path", "tensorboard_config", "wait", "inputs", "additional_estimator_kwargs",
                      "recipe_overrides", "pysdk_launch_executor"});
    keys_.allow_only(config("tensorboard_config"), {"output_path", "container_logs_path"});
    keys_.allow_only(config("inputs"), {"s3", "file_system"});
    keys_.allow_only(config("inputs.file_system"), {"id", "type", "directory_path", "access_mode"});
    keys_.allow_only(
        config("additional_estimator_kwargs"),
        split("base_job_name checkpoint_local_path checkpoint_s3_uri disable_output_compression "
              "disable_profiler enable_infra_check enable_network_isolation enable_remote_debug "
              "encrypt_inter_container_traffic environment image_uri input_mode instance_count instance_type "
              "keep_alive_period_in_seconds max_retry_attempts max_run max_wait metric_definitions "
              "output_kms_key role security_group_ids subnets tags training_plan use_spot_instances "
              "use_training_recipe volume_kms_key volume_size",
              ' '));
    keys_.flag(config("wait"), true);
    text("region", {32, R"([a-z]+(\-[a-z0-9]+)+)", "a region such as us-west-2"});
  }

  void add_algorithm() {
    const std::string& image = submission_.cluster.container;
    if (!fits(image, kImage)) {
      problems_.add("container is {}; SageMaker needs {}, in at most {} characters", image,
                    kImage.description, kImage.longest);
    }
    const std::vector<std::string> command = container_command(submission_);
    Json& algorithm = request_["AlgorithmSpecification"];
    algorithm = {{"TrainingImage", image},
                 {"TrainingInputMode", keys_.word(argument("input_mode"), {"File", "FastFile"})},
                 {"ContainerEntrypoint", Json::array({command[0]})},
                 {"ContainerArguments", Json::array({command[1]})}};
    if (!fits(command[0], {256, kMetricName.pattern, ""}))
      problems_.add("braise_program must be one line of at most 256 characters");
    const std::vector<std::string> metrics = keys_.items(argument("metric_definitions"));
    check_count(argument("metric_definitions"), metrics.size(), 40);
    for (const std::string& metric : metrics) {
      keys_.allow_only(metric, {"Name", "Regex"});
      algorithm["MetricDefinitions"].push_back({{"Name", required(metric + ".Name", kMetricName)},
                                                {"Regex", required(metric + ".Regex", kMetricPattern)}});
    }
    copy_flag("enable_remote_debug", "/RemoteDebugConfig/EnableRemoteDebug");
    copy_flag("enable_infra_check", "/InfraCheckConfig/EnableInfraCheck");
    if (keys_.flag(argument("disable_profiler"), false)) request_["ProfilerConfig"]["DisableProfiler"] = true;
  }

  void add_resources() {
    const std::string& instance = submission_.cluster.instance.name;
    std::vector<std::string> types;
    for (const auto& [families, sizes] : kInstanceTypes) {
      for (const std::string& family : split(families, ' ')) {
        for (const std::string& size : split(sizes, ' ')) types.push_back(fmt::format("{}.{}", family, size));
      }
    }
    // The service adds families faster than this list does.
    const std::string family = instance.substr(0, instance.find('.')) + ".";
    const bool may_be_new =
        submission_.cluster.instance.is_unlisted && instance != kGenericInstance &&
        std::ranges::none_of(types, [&](const std::string& type) { return type.starts_with(family); });
    if (std::ranges::count(types, instance) == 0 && !may_be_new) {
      const std::string nearest = nearest_word(instance, types);
      problems_.add("instance_type is {}, which SageMaker does not have for training; name one such as ml.{}",
                    instance, nearest.empty() ? "p5.48xlarge" : nearest);
    }
    request_["ResourceConfig"] = {{"InstanceType", "ml." + instance},
                                  {"InstanceCount", submission_.nodes},
                                  {"VolumeSizeInGB", keys_.integer(argument("volume_size"), 30, 1, 16384)}};
    copy_text("volume_kms_key", kKmsKey, "/ResourceConfig/VolumeKmsKeyId");
    copy_text("training_plan", kPlan, "/ResourceConfig/TrainingPlanArn");
    copy_integer("keep_alive_period_in_seconds", 0, 21600, "/ResourceConfig/KeepAlivePeriodInSeconds");
    copy_integer("max_retry_attempts", 1, 30, "/RetryStrategy/MaximumRetryAttempts");
  }

  void add_time_limits() {
    constexpr int64_t kADay = 86400;
    constexpr int64_t kLongestRun = 28 * kADay;
    constexpr int64_t kUpstreamDefault = 1800;
    const int64_t limit = submission_.cluster.time_limit_seconds;
    int64_t seconds = keys_.integer(argument("max_run"), limit > 0 ? limit : kADay, 1, kMostSeconds);
    // A max_run that is still the one in upstream's cluster file gives way to run.time_limit.
    const auto origin = submission_.cluster.origins.find(argument("max_run"));
    if (limit > 0 && seconds == kUpstreamDefault && origin != submission_.cluster.origins.end() &&
        fs::path(origin->second.name).filename() == "sm_jobs.yaml")
      seconds = limit;
    request_["StoppingCondition"]["MaxRuntimeInSeconds"] = seconds;
    if (seconds > kLongestRun) {
      warnings_.push_back(
          fmt::format("the job may run for {}, and SageMaker allows 28 days unless your quota was raised",
                      format_duration(static_cast<double>(seconds))));
    }
    if (!keys_.flag(argument("use_spot_instances"), false)) {
      if (keys_.has(argument("max_wait")))
        keys_.reject(argument("max_wait"), "needs use_spot_instances=true");
      return;
    }
    if (!keys_.has(argument("max_wait")))
      keys_.reject(argument("use_spot_instances"), "needs max_wait, the seconds to wait and run in all");
    request_["EnableManagedSpotTraining"] = true;
    copy_integer("max_wait", seconds, kMostSeconds, "/StoppingCondition/MaxWaitTimeInSeconds");
  }

  // Empty if the recipe does not name it.
  std::string named_path(const std::string& key) const {
    const auto found = std::ranges::find(submission_.paths, key, &NamedPath::key);
    return found == submission_.paths.end() ? "" : found->path;
  }

  void add_outputs() {
    const std::string output = text(config("output_path"), kAddress, output_address(submission_));
    request_["OutputDataConfig"]["S3OutputPath"] = output;
    copy_text("output_kms_key", kKmsKey, "/OutputDataConfig/KmsKeyId");
    if (keys_.flag(argument("disable_output_compression"), false))
      request_["OutputDataConfig"]["CompressionType"] = "NONE";

    // By the run's name and not the job's, so that the same command continues the run.
    const std::string usual =
        fmt::format("{}/{}/checkpoints/", without_last_slashes(output), submission_.name);
    if (fits(output, kAddress) &&
        !(fits(usual, kAddress) && fits(launch_files_address(submission_), kAddress)))
      keys_.reject(config("output_path"), "leaves no room for the run's name in {} characters",
                   kAddress.longest);
    // SageMaker takes it as a prefix, so without the slash "run-1" would also download "run-10".
    const std::string key = argument("checkpoint_s3_uri");
    const std::string saves =
        keys_.has(key) ? checked(key, without_last_slashes(keys_.text(key)) + "/", kAddress) : usual;
    request_["CheckpointConfig"] = {
        {"S3Uri", saves},
        {"LocalPath", text(argument("checkpoint_local_path"), kFolder, opt_ml::kCheckpoints)}};

    const std::string address = config("tensorboard_config.output_path");
    const std::string folder = config("tensorboard_config.container_logs_path");
    if (!keys_.has(address) && !keys_.has(folder)) return;
    const std::string logs = named_path(kLogDirKey);
    const std::string copied = text(folder, kFolder, fits(logs, kFolder) ? logs : opt_ml::kTensorBoard);
    request_["TensorBoardOutputConfig"] = {{"S3OutputPath", required(address, kAddress)},
                                           {"LocalPath", copied}};
    if (!logs.empty() && !lies_under(logs, copied))
      keys_.reject(folder, "is {}, but exp_manager.explicit_log_dir is {}; make them equal, or unset one",
                   copied, logs);
  }

  void add_channel(const std::string& name, Json source) {
    request_["InputDataConfig"].push_back({{"ChannelName", name}, {"DataSource", std::move(source)}});
  }

  void add_s3_channel(const std::string& name, const std::string& address) {
    add_channel(
        name,
        {{"S3DataSource",
          {{"S3DataType", "S3Prefix"}, {"S3Uri", address}, {"S3DataDistributionType", "FullyReplicated"}}}});
  }

  void add_channels() {
    add_s3_channel(opt_ml::kLaunchChannel, launch_files_address(submission_));
    request_["InputDataConfig"][0]["InputMode"] = "File";
    const std::string file_system = config("inputs.file_system");
    const bool has_file_system = !keys_.text_map(file_system).empty();
    for (const auto& [name, address] : keys_.text_map(config("inputs.s3"))) {
      if (address.empty()) continue;
      const std::string path = config("inputs.s3." + name);
      if (name == opt_ml::kLaunchChannel || (has_file_system && name == opt_ml::kFileSystemChannel))
        keys_.reject(path, "is a channel that Braise adds itself; give yours another name");
      add_s3_channel(checked(path, name, kChannel), checked(path, address, kAddress));
    }
    if (has_file_system) {
      if (!keys_.has(file_system + ".type"))
        keys_.reject(file_system + ".type", "is not set; it must be EFS or FSxLustre");
      if (!keys_.has(argument("subnets"))) keys_.reject(file_system, "needs cluster.{}", argument("subnets"));
      const std::string access = keys_.word(file_system + ".access_mode", {"ro", "rw"});
      add_channel(opt_ml::kFileSystemChannel,
                  {{"FileSystemDataSource",
                    {{"FileSystemId", required(file_system + ".id", kFileSystem)},
                     {"FileSystemType", keys_.word(file_system + ".type", {"EFS", "FSxLustre"})},
                     {"DirectoryPath", required(file_system + ".directory_path", kFolder)},
                     {"FileSystemAccessMode", access}}}});
      request_["InputDataConfig"].back()["InputMode"] = "File";
      file_system_is_writable_ = access == "rw";
    }
    check_count(config("inputs"), request_["InputDataConfig"].size() - 1, 19);
  }

  void check_needs_no_network() {
    const auto reject = [&](const std::string& key, const char* mend) {
      keys_.reject(argument("enable_network_isolation"), "cuts the job off from what {} names; {}", key,
                   mend);
    };
    for (const std::string& key : native_keys().path_keys({PathRole::kBucketOutput})) {
      if (is_in_bucket(submission_.configuration, key))
        reject(key, "unset that, and SageMaker does the copying");
    }
    for (const std::string& key : native_keys().path_keys({PathRole::kInput, PathRole::kModel})) {
      const Json value = value_at(submission_.configuration, "recipes." + key);
      const bool is_on_hub = native_keys().find("recipes." + key)->domain.role == PathRole::kModel &&
                             python_text(value).find('/') != std::string::npos && named_path(key).empty();
      const auto is_data_set = [](const Json& entry) { return names_hub_data(python_text(entry)); };
      const bool has_data_set = key.ends_with("_dir") && std::any_of(value.begin(), value.end(), is_data_set);
      if (is_on_hub || has_data_set || json_text(value).find("s3://") != std::string::npos)
        reject(key, "bring that in as a channel");
    }
  }

  void add_network() {
    copy_flag("enable_network_isolation", "/EnableNetworkIsolation");
    if (keys_.flag(argument("enable_network_isolation"), false)) check_needs_no_network();
    copy_flag("encrypt_inter_container_traffic", "/EnableInterContainerTrafficEncryption");
    if (!keys_.has(argument("subnets")) && !keys_.has(argument("security_group_ids"))) return;
    for (const auto& [name, field, most] :
         {std::tuple("subnets", "Subnets", 16), {"security_group_ids", "SecurityGroupIds", 5}}) {
      const std::vector<std::string> ids = keys_.texts(argument(name));
      if (ids.empty())
        keys_.reject(argument(name), "is not set; a VPC needs both subnets and security_group_ids");
      check_count(argument(name), ids.size(), most);
      for (const std::string& id : ids)
        request_["VpcConfig"][field].push_back(checked(argument(name), id, kNetworkId));
    }
  }

  // Plain variables travel in the submission's files, where no limit applies.
  void add_environment() {
    for (const auto& [name, value] : keys_.text_map(argument("environment")))
      checked(argument("environment"), name, kVariable);
    if (submission_.secret_names.size() > kSageMakerVariables)
      problems_.add("the job has more than the {} secret variables that SageMaker takes",
                    kSageMakerVariables);
    for (const std::string& name : submission_.secret_names) {
      if (!fits(name, kVariable)) problems_.add("SageMaker takes no variable named {:.100}", name);
    }
  }

  // As the SDK, it takes a map or a list of {Key, Value}.
  void add_tags() {
    const std::string path = argument("tags");
    std::map<std::string, std::string> tags;
    if (!keys_.value(path).is_array()) {
      tags = keys_.text_map(path);
    } else {
      for (const std::string& item : keys_.items(path)) {
        keys_.allow_only(item, {"Key", "Value"});
        tags[keys_.text(item + ".Key")] = keys_.text(item + ".Value");
      }
    }
    check_count(path, tags.size(), 50);
    for (const auto& [key, value] : tags)
      request_["Tags"].push_back(
          {{"Key", checked(path, key, kTagKey)}, {"Value", checked(path, value, kTagValue)}});
  }

  void check_input(const NamedPath& named) {
    if (!lies_under(named.path, opt_ml::kChannels)) {
      if (lies_under(named.path, "/opt/ml")) return;
      warnings_.push_back(fmt::format("{} needs {}, which is in no channel, so the image must hold it",
                                      named.key, named.path));
      return;
    }
    for (const Json& channel : request_["InputDataConfig"]) {
      if (lies_under(named.path, opt_ml::kChannels + channel["ChannelName"].get<std::string>())) return;
    }
    problems_.add("{} is {}, but the job has no such channel; add it under cluster.{}", named.key, named.path,
                  config("inputs.s3"));
  }

  void check_paths() {
    const std::string synced = request_["CheckpointConfig"]["LocalPath"];
    const bool saves_to_s3 = is_in_bucket(submission_.configuration, kCheckpointDirKey);
    const std::string holder = named_path(kCheckpointDirKey).empty() ? kRunDirKey : kCheckpointDirKey;
    const auto outlasts_an_attempt = [&](const std::string& path) {
      return lies_under(path, synced) ||
             (file_system_is_writable_ &&
              lies_under(path, opt_ml::kChannels + std::string(opt_ml::kFileSystemChannel)));
    };
    const auto is_kept = [&](const std::string& path) {
      return outlasts_an_attempt(path) || lies_under(path, opt_ml::kOutput) ||
             lies_under(path, opt_ml::kModel);
    };
    // Unlike ours, another trainer leaves no copy of its model in opt_ml::kModel.
    const std::string& saves = submission_.checkpoint_folder;
    const bool in_container = !saves.empty() && saves.find("://") == std::string::npos;
    if (submission_.must_keep_results && in_container && !is_kept(saves)) {
      problems_.add("the checkpoints would be in {}, which SageMaker discards when the job ends; set {}={}",
                    saves, kCheckpointDirKey, synced);
    }
    for (const NamedPath& named : submission_.paths) {
      if (!named.output) {
        check_input(named);
      } else if (named.key == kRunDirKey && !is_kept(named.path)) {
        problems_.add("{} is {}, which SageMaker discards when the job ends; unset it", named.key,
                      named.path);
      } else if (named.key == holder && !saves_to_s3 && !outlasts_an_attempt(named.path)) {
        warnings_.push_back(
            fmt::format("{} is {}, outside {}, so a job that is stopped or interrupted cannot resume",
                        named.key, named.path, synced));
      }
    }
  }

  const Submission& submission_;
  ClusterKeys keys_;
  Problems& problems_;
  std::vector<std::string>& warnings_;
  Json request_ = Json::object();
  bool file_system_is_writable_ = false;
};

}  // namespace

Json training_job_request(const Submission& submission, Problems& problems,
                          std::vector<std::string>& warnings) {
  return RequestBuilder(submission, problems, warnings).build();
}

Json training_job_request(const Submission& submission) {
  Problems none;
  std::vector<std::string> said_before;
  return training_job_request(submission, none, said_before);
}

std::string launch_files_address(const Submission& submission) {
  ClusterKeys keys(submission.cluster);
  return fmt::format("{}/{}/{}/", without_last_slashes(output_address(submission)),
                     job_name(submission, keys), opt_ml::kLaunchChannel);
}

}  // namespace braise
