#include "agent/engine.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <deque>
#include <optional>

#include "base/error.h"
#include "base/process.h"
#include "base/terminal.h"

namespace braise {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = ChildProcess::Notice::Kind;

constexpr size_t kLastLinesShown = 12;
// `timeout` and the like signal both a process and its group, which is one request and not two.
constexpr auto kSameRequest = std::chrono::milliseconds(100);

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

class Supervisor {
 public:
  Supervisor(const EngineCall& call, const std::vector<std::string>& command)
      : call_(call), engine_(command, call.input, call.environment) {
    if (!call.log.empty()) log_.emplace(call.log);
  }

  void run() {
    while (true) {
      const ChildProcess::Notice notice = engine_.next(signals_);
      if (notice.kind == Kind::kExited || notice.kind == Kind::kKilled) return conclude(notice);
      if (notice.kind == Kind::kSignal) {
        on_signal(notice.number);
      } else {
        on_line(notice);
      }
    }
  }

 private:
  void on_signal(int number) {
    if (number == SIGTSTP) {
      engine_.signal_group(SIGSTOP);
      ::raise(SIGSTOP);
      engine_.signal_group(SIGCONT);
    } else if (!stop_time_) {
      stop_time_ = Clock::now();
      engine_.signal(number == SIGINT ? SIGINT : SIGTERM);
      if (call_.arguments.front() == "train") {
        print_message("Saving and stopping after this step. Ctrl-C again stops at once, without saving.");
      }
    } else if (number == SIGINT && Clock::now() - *stop_time_ > kSameRequest) {
      killed_ = true;
      engine_.signal_group(SIGKILL);
    }
  }

  void on_line(const ChildProcess::Notice& notice) {
    write_log(notice.line);
    const Json event = notice.kind == Kind::kOutputLine ? Json::parse(notice.line, nullptr, false) : Json();
    if (!event.is_object() || !event.contains("event")) {
      last_lines_.push_back(notice.line);
      if (last_lines_.size() > kLastLinesShown) last_lines_.pop_front();
    } else if (event["event"] == "error") {
      error_ = event.value("message", "");
    } else if (event["event"] == "warning") {
      print_warning(event.value("message", ""));
    } else if (event["event"] == "note") {
      print_message(event.value("message", ""));
    } else if (call_.on_event) {
      call_.on_event(event);
    }
  }

  // Losing the log is no reason to kill a run that may yet save.
  void write_log(const std::string& line) {
    try {
      if (log_) log_->write(line + "\n");
    } catch (const std::runtime_error& error) {
      log_.reset();
      print_warning(fmt::format("{}; going on without a log", error.what()));
    }
  }

  void conclude(const ChildProcess::Notice& end) {
    clear_status();
    const bool exited = end.kind == Kind::kExited;
    if (exited && end.number == 0) return;
    if (!exited && stop_time_ && (killed_ || end.number == SIGINT || end.number == SIGTERM))
      throw Interrupted();
    if (exited && end.number == kExitBadInput && !error_.empty()) throw InputError(error_);
    std::string message = error_;
    if (message.empty()) {
      message =
          exited ? fmt::format("the engine ended with status {}", end.number) : explain_signal(end.number);
      if (!last_lines_.empty())
        message += fmt::format("\nIts last words:\n  {}", fmt::join(last_lines_, "\n  "));
      write_log(message);
    }
    if (log_) message += fmt::format("\nThe log is {}", call_.log.string());
    throw std::runtime_error(message);
  }

  const EngineCall& call_;
  SignalQueue signals_;
  ChildProcess engine_;
  std::optional<AppendFile> log_;
  std::deque<std::string> last_lines_;  // That were not events.
  std::string error_;
  std::optional<Clock::time_point> stop_time_;
  bool killed_ = false;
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
