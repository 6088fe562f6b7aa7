// The entry point of `braise-engine train`.
#pragma once

#include "job/job.h"

namespace braise {

// Runs the job to its last step, or until SIGINT, SIGTERM or SIGUSR1, from wherever it had got to.
void train(Job job);

}  // namespace braise
