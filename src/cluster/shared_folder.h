// What back ends have in common whose nodes write to the submission's folder: Slurm, MPI and this machine.
#pragma once

#include <functional>
#include <vector>

#include "cluster/backend.h"

namespace braise {

// srun and mpirun end every node once one fails, and then lose the exit status. So the first node that does
// not finish writes its status, and on further lines the cause, to this file. Each start of the job removes
// it.
inline constexpr const char* kEndingFile = "outcome";

// Holds the step of the newest checkpoint that the submission has saved, for scripts that requeue it.
inline constexpr const char* kSavedStepFile = "saved-step";

// How a job ended whose launcher gave `exit_status`.
SubmissionStatus read_outcome(const fs::path& folder, int exit_status);

// Passes on the text of the files that `list` gives, which may grow and become more, until `is_over`.
void read_logs(const std::function<std::vector<fs::path>()>& list, const LogRequest& request,
               const std::function<bool()>& is_over, const TextSink& sink);

}  // namespace braise
