// How an answer is scored.
#pragma once

#include <string>
#include <vector>

#include "base/json_fields.h"

namespace braise {

inline const std::vector<std::string> kRewardPresets = {"exact", "contains", "json",
                                                        "gsm8k", "math",     "choice"};

// A preset, or else a command.
struct RewardSpec {
  std::string preset;
  std::vector<std::string> command;
  double timeout_seconds = 300;  // For the command's next reply.
};
BRAISE_JSON_FIELDS(RewardSpec, preset, command, timeout_seconds)

}  // namespace braise
