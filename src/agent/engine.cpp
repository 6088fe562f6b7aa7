#include "agent/engine.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>

#include "agent/ranks.h"
#include "base/error.h"
#include "base/process.h"
#include "base/terminal.h"

namespace braise {
namespace {

using Clock = ChildProcesses::Clock;
using Notice = ChildProcesses::Notice;
using Kind = Notice::Kind;

constexpr size_t kLastLinesShown = 12;
// `timeout` and the like signal both a process and its group, which is one request and not two.
constexpr auto kSameRequest = std::chrono::milliseconds(100);
// How long the rank that caused a failure has to say so and exit, once another has noticed.
constexpr auto kTimeToExplain = std::chrono::seconds(5);

std::string explain_signal(int number) {
  const std::string name =
      fmt::format("the engine was killed by signal {} ({})", number, ::strsignal(number));
  switch (number) {
    case SIGKILL:
      return name +
             ". Most often the system ran out of memory: try fewer rows at a time (model.train_batch_size), "
             "shorter rows (model.max_context_width), or model.activation_checkpointing=true";
    case SIGBUS:
      return name + ". A file that it was reading may have been cut short, or a disk may be full";
    case SIGSEGV:
    case SIGABRT:
    case SIGFPE:
    case SIGILL:
      return name + ". This is a fault in Braise or in a library that it uses, not in your recipe";
    default:
      return name + ", which Braise did not send";
  }
}

struct Rank {
  // Losing the log is no reason to kill a run that may yet save.
  void write_log(const std::string& line) {
    try {
      if (log) log->write(line + "\n");
    } catch (const std::runtime_error& failure) {
      log.reset();
      print_warning(fmt::format("{}; going on without a log", failure.what()));
    }
  }

  std::string cause_of_end() const {
    if (!error.empty()) return error;
    std::string text = end->kind == Kind::kKilled
                           ? explain_signal(end->number)
                           : fmt::format("the engine ended with status {}", end->number);
    if (!last_lines.empty()) text += fmt::format("\nIts last words:\n  {}", fmt::join(last_lines, "\n  "));
    return text;
  }

  std::unique_ptr<AppendFile> log;
  std::deque<std::string> last_lines;  // That were not events.
  std::string error;
  bool lost_a_peer = false;  // Its error only follows from another's.
  std::optional<Notice> end;
};

class Supervisor {
 public:
  Supervisor(const EngineCall& call, const std::vector<std::string>& command)
      : call_(call), ranks_(std::max<size_t>(call.logs.size(), 1)) {
    for (size_t rank = 0; rank < call.logs.size(); ++rank) {
      ranks_[rank].log = std::make_unique<AppendFile>(call.logs[rank]);
    }
    const LocalRanks plan = plan_local_ranks({command, call.input, call.environment}, std::ssize(ranks_));
    for (const ProcessSpec& process : plan.processes) engines_.start(process);
  }

  // Whoever still runs after this is killed by the destructor.
  void run() {
    while (engines_.any_running() && !cause_is_known()) {
      const Notice notice = engines_.next(signals_, deadline_);
      if (notice.kind == Kind::kDeadline) break;
      if (notice.kind == Kind::kSignal) {
        on_signal(notice.number);
      } else if (notice.kind == Kind::kExited || notice.kind == Kind::kKilled) {
        ranks_[notice.child].end = notice;
        if (notice.number != 0) on_failure(notice.child);
      } else {
        on_line(notice);
      }
    }
    clear_status();
    if (culprit_) report(*culprit_);
  }

 private:
  void on_signal(int number) {
    if (number == SIGTSTP) {
      engines_.signal_groups(SIGSTOP);
      ::raise(SIGSTOP);
      engines_.signal_groups(SIGCONT);
    } else if (!stop_time_) {
      stop_time_ = Clock::now();
      engines_.signal(number == SIGINT ? SIGINT : SIGTERM);
      if (call_.arguments.front() == "train") {
        print_message("Saving and stopping after this step. Ctrl-C again stops at once, without saving.");
      }
    } else if (number == SIGINT && Clock::now() - *stop_time_ > kSameRequest) {
      throw Interrupted();
    }
  }

  void on_line(const Notice& notice) {
    Rank& rank = ranks_[notice.child];
    rank.write_log(notice.line);
    const Json event = notice.kind == Kind::kOutputLine ? Json::parse(notice.line, nullptr, false) : Json();
    if (!event.is_object() || !event.contains("event")) {
      rank.last_lines.push_back(notice.line);
      if (rank.last_lines.size() > kLastLinesShown) rank.last_lines.pop_front();
    } else if (event["event"] == "error") {
      rank.error = event.value("message", "an error with no message");
      rank.lost_a_peer = event.value("secondary", false);
      on_failure(notice.child);
    } else if (event["event"] == "warning") {
      print_warning(event.value("message", ""));
    } else if (event["event"] == "note") {
      print_message(event.value("message", ""));
    } else if (call_.on_event && notice.child == 0) {
      call_.on_event(event);
    }
  }

  void on_failure(size_t rank) {
    if (!culprit_ || (ranks_[*culprit_].lost_a_peer && !ranks_[rank].lost_a_peer)) culprit_ = rank;
    if (!deadline_ && ranks_.size() > 1) deadline_ = Clock::now() + kTimeToExplain;
  }

  bool cause_is_known() const { return culprit_ && !ranks_[*culprit_].lost_a_peer && ranks_[*culprit_].end; }

  [[noreturn]] void report(size_t index) {
    Rank& rank = ranks_[index];
    const auto ended = [&](Kind kind, int number) {
      return rank.end && rank.end->kind == kind && rank.end->number == number;
    };
    if (stop_time_ && (ended(Kind::kKilled, SIGINT) || ended(Kind::kKilled, SIGTERM))) throw Interrupted();
    if (ended(Kind::kExited, kExitBadInput) && !rank.error.empty()) throw InputError(rank.error);
    std::string message = rank.cause_of_end();
    if (rank.error.empty()) rank.write_log(message);
    if (ranks_.size() > 1) message = fmt::format("rank {}: {}", index, message);
    if (rank.log) message += fmt::format("\nThe log is {}", call_.logs[index].string());
    throw std::runtime_error(message);
  }

  const EngineCall& call_;
  SignalQueue signals_;
  ChildProcesses engines_;
  std::vector<Rank> ranks_;
  std::optional<size_t> culprit_;  // The first to fail by itself, or else the first to fail.
  std::optional<Clock::time_point> deadline_;
  std::optional<Clock::time_point> stop_time_;
};

}  // namespace

fs::path engine_program() {
  const char* chosen = std::getenv("BRAISE_ENGINE");
  fs::path program = chosen != nullptr && *chosen != '\0' ? chosen : program_folder() / "braise-engine";
  if (::access(program.c_str(), X_OK) != 0) {
    fail("cannot run the engine {}: {}. Build it with scripts/build, or set BRAISE_ENGINE to its path",
         program.string(), std::strerror(errno));
  }
  return program;
}

void run_engine(const EngineCall& call) {
  std::vector<std::string> command = call.arguments;
  command.insert(command.begin(), engine_program());
  Supervisor(call, command).run();
}

}  // namespace braise
