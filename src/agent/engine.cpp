// One supervised engine, whose fault becomes an exception.
#include "agent/engine.h"

#include <unistd.h>

#include <cstring>

#include "agent/ranks.h"
#include "base/error.h"
#include "base/system/gpu_driver.h"
#include "base/system/sockets.h"
#include "base/terminal.h"
#include "formats/run_names.h"

namespace braise {

fs::path engine_program() {
  fs::path program = environment_variable("BRAISE_ENGINE");
  if (program.empty()) program = program_folder() / "braise-engine";
  if (::access(program.c_str(), X_OK) != 0) {
    fail("cannot run the engine {}: {}. Build it with scripts/build, or set BRAISE_ENGINE to its path",
         program.string(), std::strerror(errno));
  }
  return program;
}

EngineSession::EngineSession(const Job& job, EngineCall call) {
  const fs::path file = scratch_.emplace().path() / kJobFile;
  write_json(file, job_to_json(job));
  call.arguments.insert(call.arguments.begin() + 1, file);
  call.ranks = job.parallel.devices;
  start(call);
}

void EngineSession::start(const EngineCall& call) {
  ProcessSpec process{call.arguments, "", with_cuda_compat({})};
  process.arguments.insert(process.arguments.begin(), engine_program());
  RankPlan plan{.ranks_per_node = call.ranks};
  Descriptor store;
  if (call.ranks > 1) {
    store = listen_for("127.0.0.1", "", 0);
    plan.place = {.master_address = "127.0.0.1", .master_port = own_port(store), .interface = "lo"};
    // The other ranks then wait for the first as long as a person may take to type.
    process.environment["BRAISE_HEARTBEAT_SECONDS"] = "60";
  }
  Supervision supervision{
      .processes = plan_local_ranks(process, plan), .on_event = call.on_event, .more_input = call.more_input};
  supervision.processes[0].takes_more_input = call.more_input != nullptr;
  if (call.ranks > 1) hand_over_store(store, supervision.processes[0]);
  ranks_.emplace(std::move(supervision), stop_);
}

void EngineSession::watch(std::chrono::milliseconds time) {
  ranks_.value().watch(time);
  if (!ranks_.value().is_over()) return;
  finish();
  fail("the engine ended without an answer");
}

void EngineSession::finish() {
  Supervisor& ranks = ranks_.value();
  ranks.end_input();
  while (!ranks.is_over()) ranks.watch(std::chrono::seconds(1));
  clear_status();
  const std::optional<Fault> fault = ranks.fault();
  if (!fault) return;
  if (fault->kind == Fault::Kind::kInterrupted) throw Interrupted();
  if (fault->kind == Fault::Kind::kBadInput) throw InputError(fault->cause);
  throw std::runtime_error(fault->cause);
}

}  // namespace braise
