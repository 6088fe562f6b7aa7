// Parts of the ARN go into a host's name and a header, so only plain characters are taken.
#include "formats/aws/managed_mlflow.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace braise {

std::optional<ManagedMlflow> parse_mlflow_arn(const std::string& arn) {
  const auto is_plain = [](const std::string& part) {
    return !part.empty() && std::ranges::all_of(part, [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '-';
    });
  };
  const size_t slash = arn.find('/');
  const std::vector<std::string> parts = split(arn.substr(0, slash), ':');
  if (slash == std::string::npos || !is_plain(arn.substr(slash + 1)) || parts.size() != 6 ||
      !std::ranges::all_of(parts, is_plain) || parts[0] != "arn" ||
      !is_among(parts[1], {"aws", "aws-us-gov"}) || parts[2] != "sagemaker")
    return std::nullopt;
  const std::string& region = parts[3];
  if (parts[5] == "mlflow-tracking-server") {
    return ManagedMlflow{fmt::format("https://{}.experiments.sagemaker.aws", region),
                         region + ":sagemaker-mlflow", "x-mlflow-sm-tracking-server-arn: " + arn};
  }
  if (parts[5] != "mlflow-app") return std::nullopt;
  return ManagedMlflow{fmt::format("https://mlflow.sagemaker.{}.app.aws", region), region + ":sagemaker",
                       "x-sm-mlflow-app-arn: " + arn};
}

}  // namespace braise
