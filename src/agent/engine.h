// Finding braise-engine, and running it for `eval`, `generate` or `export`.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "agent/nodes/node_place.h"
#include "agent/supervisor.h"
#include "base/folders.h"
#include "job/job.h"

namespace braise {

struct EngineCall {
  std::vector<std::string> arguments;       // The mode first; see docs/engine.md.
  std::function<std::string()> more_input;  // If set, the first rank's input stays open for what it gives.
  std::function<void(const Json&)> on_event;
  int64_t ranks = 1;
};

// braise-engine beside this program, or BRAISE_ENGINE. Fails if it is not there.
fs::path engine_program();

// The engine's ranks on this machine. It prints their notes and warnings, and passes on other events. The
// first request to stop is forwarded, and a later Ctrl-C kills.
class EngineSession {
 public:
  explicit EngineSession(const EngineCall& call) { start(call); }
  // On a job that is not stored anywhere, in its layout. call.arguments lack the job's path.
  EngineSession(const Job& job, EngineCall call);

  // These two refuse or fail with the cause of a fault, or throw Interrupted. For the first, any end is one.
  void watch(std::chrono::milliseconds time);
  void finish();

 private:
  void start(const EngineCall& call);

  std::optional<ScratchFolder> scratch_;
  StopRequests stop_;
  std::optional<Supervisor> ranks_;
};

inline void run_engine(const EngineCall& call) {
  EngineSession(call).finish();
}

inline void run_engine_on(const Job& job, EngineCall call) {
  EngineSession(job, std::move(call)).finish();
}

}  // namespace braise
