// Whatever listens to a run's events on a node: the progress line, the copy to S3, a metrics service.
#pragma once

#include <memory>

#include "agent/nodes/node_place.h"
#include "job/job.h"

namespace braise {

// The agent calls its sinks in order, from one thread. An exception from either call ends the job.
class EventSink {
 public:
  virtual ~EventSink() = default;

  // Gets each event of this node's first rank, as docs/engine.md lists them. Only node 0 gets `start`, `step`
  // and `end`, and after a restart they repeat. It must return at once.
  virtual void on_event(const Json& event) = 0;
  // Waits until all is delivered. It is called when the ranks have ended, also after a failure or a signal.
  virtual void flush() {}
};

// Each gives its sink for one node of a job, or null if that node or job has no use for it. The job is
// settled by the first event. `environment` is the recipe's, and may hold secrets.
using MakeSink = std::shared_ptr<EventSink>(const Job& job, const NodePlace& place,
                                            const std::map<std::string, std::string>& environment);
MakeSink make_progress_sink, make_mlflow_sink;
inline constexpr MakeSink* kSinks[] = {make_progress_sink, make_mlflow_sink};

}  // namespace braise
