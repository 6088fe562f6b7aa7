// Reads where a job's metrics are sent.
#include "base/system/process.h"
#include "formats/aws/managed_mlflow.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

// The key's text, or else the variable's, from env_vars or from our own environment.
std::string text_or_variable(Settings& settings, const std::string& key, const std::string& variable) {
  if (settings.has(key)) return settings.text(key);
  const Json given = settings.value("env_vars");
  return given.contains(variable) && given[variable].is_string() ? given[variable].get<std::string>()
                                                                 : environment_variable(variable);
}

}  // namespace

std::optional<MlflowSpec> read_trackers(Settings& settings, const OutputSpec& output) {
  if (settings.flag("exp_manager.create_wandb_logger")) {
    settings.warn("exp_manager.create_wandb_logger",
                  "sends nothing, since Weights & Biases documents no interface but its own client. {}",
                  output.tensorboard_dir.empty()
                      ? "That can read TensorBoard's files; set exp_manager.create_tensorboard_logger=true"
                      : fmt::format("This uploads the run's metrics: wandb sync {}", output.tensorboard_dir));
  }
  const char* switch_key = "exp_manager.create_mlflow_logger";
  if (!settings.flag(switch_key)) return std::nullopt;
  const std::string block = "exp_manager.mlflow_logger_kwargs.";
  MlflowSpec mlflow{
      .tracking_uri = text_or_variable(settings, block + "tracking_uri", "MLFLOW_TRACKING_URI"),
      .experiment = text_or_variable(settings, block + "experiment_name", "MLFLOW_EXPERIMENT_NAME"),
      .run_name = settings.text(settings.has(block + "run_name") ? block + "run_name" : "run.name"),
      .prefix = settings.text(block + "prefix"),
      .run_id = settings.text(block + "run_id")};
  if (mlflow.experiment.empty()) mlflow.experiment = "braise";
  std::string& uri = mlflow.tracking_uri;
  while (uri.ends_with('/')) uri.pop_back();
  if (!uri.starts_with("http://") && !uri.starts_with("https://") && !parse_mlflow_arn(uri)) {
    settings.reject(
        switch_key,
        "needs the http or https address of a server in {}tracking_uri or MLFLOW_TRACKING_URI; {}", block,
        uri.starts_with("arn:")
            ? "an ARN must be such as arn:aws:sagemaker:REGION:ACCOUNT:mlflow-tracking-server/NAME, or that "
              "of an mlflow-app"
            : "`mlflow server` starts one");
  } else if (uri.find_first_of("@?") != std::string::npos) {
    settings.reject(
        switch_key,
        "has an address with a password or a query, which would be written to the run's files. Use "
        "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN");
  }
  if (const ConfigValue* tags = settings.find(block + "tags");
      tags != nullptr && tags->any(&ConfigValue::secret))
    settings.reject(block + "tags",
                    "holds a secret, which would be sent to the server and written to the run's files");
  const Json tags = settings.value(block + "tags");
  for (const auto& [name, value] : tags.items())
    mlflow.tags[name] = value.is_string() ? value.get<std::string>() : json_text(value);
  return mlflow;
}

}  // namespace braise
