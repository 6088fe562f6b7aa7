// A server that scores one answer for each request: where it is, what it is sent and how its reply is read.
#pragma once

#include "rewards/remote/endpoints.h"
#include "rewards/scorer.h"

namespace braise {

struct Service {
  std::string name;  // "the reward at https://..."
  Endpoint endpoint;
  std::function<Json(int64_t id, const Question& question, const std::string& answer)> request;
  // Refuses a reply that holds no reward for `id`. The message completes "... replied `...`, but". Threads
  // call it at once.
  std::function<double(int64_t id, const Json& reply)> read;
};

// Each refuses if it lacks credentials. `environment` is looked in before our own.
Service address_service(const RewardPart& part, const Variables& environment);
Service lambda_service(const RewardPart& part, const Variables& environment);
Service judge_service(const RewardPart& part, const Variables& environment);

}  // namespace braise
