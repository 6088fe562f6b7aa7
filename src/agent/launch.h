#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/files.h"
#include "job/job.h"

namespace braise {

struct Launch {
  Job job;                                         // Before its data is prepared.
  std::string recipe_yaml;                         // Resolved, with secrets masked.
  std::map<std::string, std::string> environment;  // For the engine. It may hold secrets.
  fs::path cache_dir;
  bool fresh = false;
  bool global_batch_is_given = false;  // Otherwise a resumed run keeps its own.
};

// Both check the job against its model and any earlier run, and prepare its data. If they refuse, the disk is
// as they found it.

// Writes what train() would hand to the engine, apart from any earlier run's files, and lists it.
std::vector<fs::path> write_launch_files(Launch launch);

// Trains on this machine. Returns the summary that `run --json` prints.
Json train(Launch launch);

}  // namespace braise
