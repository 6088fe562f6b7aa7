// A script runs under the same agent as the engine, with a Job that holds only its layout and folder.
#include "agent/script.h"

#include "agent/agent.h"
#include "agent/ranks.h"
#include "base/error.h"

namespace braise {

Json run_script(const ScriptLaunch& launch) {
  if (launch.arguments.empty()) refuse("there is no program to run");
  const fs::path run_dir = fs::absolute(launch.run_dir);
  const fs::path working_dir =
      launch.working_dir.empty() ? fs::current_path() : fs::absolute(launch.working_dir);
  Job job;
  job.name = launch.name;
  job.submission = launch.submission;
  job.parallel = {.nodes = launch.place.count, .devices = launch.ranks_per_node};
  job.output.run_dir = run_dir;
  job.recovery = launch.recovery;

  Agent agent(job, launch.place);
  Nodes& nodes = agent.nodes();
  Changes changes;
  bool prepared = false;
  const auto prepare = [&] {
    const bool is_leader = nodes.find_disk_leaders(run_dir)[launch.place.rank] == launch.place.rank;
    nodes.together([&] {
      if (!is_leader) return;
      agent.lock(run_dir);
      if (launch.prepare && !std::exchange(prepared, true)) launch.prepare();
    });
    RankProgram program{
        .process = {launch.arguments, "", launch.environment}, .is_engine = false, .changes = &changes};
    set_default(program.process, "PYTHONUNBUFFERED", "1");
    nodes.together([&] {
      std::error_code error;
      fs::current_path(working_dir, error);
      if (error) refuse("cannot work in {}: {}", working_dir.string(), error.message());
      const std::string& name = launch.arguments[0];
      const auto found =
          find_program(name, launch.environment.contains("PATH") ? launch.environment.at("PATH") : "");
      if (!found)
        refuse("cannot run {}: it is {}", name,
               name.find('/') == std::string::npos ? "not on PATH" : "missing, or is not executable");
      program.process.arguments[0] = *found;
    });
    return program;
  };
  Ending ending;
  try {
    ending = agent.run(prepare);
  } catch (const std::exception&) {
    if (agent.has_started_ranks()) changes.keep();
    throw;
  }
  changes.keep();
  return {{"name", launch.name},
          {"status", ending.was_asked_to_stop ? "stopped" : "finished"},
          {"restarts", ending.restarts},
          {"run_dir", run_dir.string()}};
}

}  // namespace braise
