// The ARN of a tracking server or an app of SageMaker's managed MLflow, as AWS's sagemaker-mlflow reads it.
#pragma once

#include <optional>
#include <string>

namespace braise {

struct ManagedMlflow {
  std::string address;
  std::string scope;   // "REGION:SERVICE", for signatures.
  std::string header;  // It tells the region's shared address which server is meant.
};

// Nothing if `arn` is no such ARN.
std::optional<ManagedMlflow> parse_mlflow_arn(const std::string& arn);

}  // namespace braise
