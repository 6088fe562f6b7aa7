// A user's command stays running. It reads one request a line, and may reply in any order.
#include <fmt/ranges.h>

#include <cstring>
#include <deque>

#include "base/strings.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "rewards/scorer.h"

namespace braise {
namespace {

constexpr size_t kLongestReply = size_t{1} << 20;
constexpr size_t kLongestQuote = 200;
constexpr size_t kErrorLinesShown = 8;
constexpr auto kTimeToExit = std::chrono::seconds(2);

// Calls a function as verl's reward managers do: with one answer, or with lists if its parameters are plural.
constexpr const char* kFunctionCaller = R"(
import asyncio, importlib.util, inspect, json, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
path, name, keywords = sys.argv[1:]
sys.path.append(os.path.dirname(os.path.abspath(path)))
spec = importlib.util.spec_from_file_location("reward_module", path)
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
function = getattr(module, name, None) or sys.exit(f"{path} has no function named {name}")
parameters = inspect.signature(function).parameters
in_lists = "solution_strs" in parameters
by_name = in_lists or "solution_str" in parameters or any(p.kind == p.VAR_KEYWORD for p in list(parameters.values())[:1])
for line in sys.stdin:
    request = json.loads(line)
    record = request["record"]
    given = {
        "data_source": record.get("data_source"),
        "solution_str": request["completion"],
        "ground_truth": (record.get("reward_model") or {}).get("ground_truth"),
        "extra_info": record.get("extra_info") or {},
    }
    if in_lists:
        given = {key + "s": [value] for key, value in given.items()}
    more = json.loads(keywords)
    score = function(**given, **more) if by_name else function(*given.values(), **more)
    score = asyncio.run(score) if inspect.iscoroutine(score) else score
    score = score[0] if in_lists else score
    score = score["score"] if isinstance(score, dict) else score
    print(json.dumps({"id": request["id"], "reward": float(score)}), file=replies, flush=True)
)";

// As the user wrote it, without what Braise put around it.
std::string name_of(const RewardPart& part) {
  const std::vector<std::string>& words = part.command;
  if (part.calls_function) return fmt::format("the reward function `{}:{}`", words.at(1), words.at(2));
  if (words.size() == 3 && words[0] == "/bin/sh" && words[1] == "-c")
    return fmt::format("the reward command `{}`", words[2]);
  return fmt::format("the reward command `{}`", fmt::join(words, " "));
}

class CommandScorer : public Scorer {
 public:
  CommandScorer(const RewardPart& part, const RewardSpec& reward, const Variables& environment)
      : name_(name_of(part)),
        timeout_seconds_(reward.timeout_seconds),
        copies_(std::max<int64_t>(1, reward.workers)) {
    const std::optional<fs::path> program =
        find_program(part.command.front(), environment.contains("PATH") ? environment.at("PATH") : "");
    if (!program && part.calls_function) refuse("{} needs python3, which is not on the PATH", name_);
    if (!program) refuse("{} names no program that is there and can be run", name_);
    ProcessSpec process{.arguments = part.command,
                        .environment = environment,
                        .takes_more_input = true,
                        .longest_line = kLongestReply};
    process.arguments.front() = *program;
    if (part.calls_function) process.arguments.insert(process.arguments.begin() + 1, {"-c", kFunctionCaller});
    process.environment["PYTHONUNBUFFERED"] = "1";
    for (int64_t copy = 0; copy < copies_; ++copy) child_.start(process);
  }

  // A command may have work of its own to finish once its input ends.
  ~CommandScorer() override {
    end_inputs();
    try {
      const auto deadline = Clock::now() + kTimeToExit;
      while (waiting_.empty() && child_.any_running() &&
             child_.next(nullptr, deadline).kind != Kind::kDeadline && Clock::now() < deadline)
        continue;
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it is killed next
    }
  }

  void submit(const Question& question, const std::string& answer, Receiver receiver) override {
    child_.send(next_id_ % copies_, json_text(reward_request(next_id_, question, answer)) + "\n");
    waiting_[next_id_++] = {question.where, std::move(receiver.on_reward)};
    last_sign_ = Clock::now();
  }

  bool wait(std::chrono::milliseconds time, bool all_submitted) override {
    for (const auto deadline = Clock::now() + time;
         !waiting_.empty() && ending_.empty() && Clock::now() < deadline;) {
      const ChildProcesses::Notice notice = child_.next(nullptr, deadline);
      if (notice.kind == Kind::kOutputLine) take_reply(notice.line);
      if (notice.kind == Kind::kErrorLine) error_lines_.push_back(notice.line.substr(0, kLongestQuote));
      if (error_lines_.size() > kErrorLinesShown) error_lines_.pop_front();
      if (notice.kind == Kind::kExited) ending_ = fmt::format("ended with status {}", notice.number);
      if (notice.kind == Kind::kKilled)
        ending_ = fmt::format("was killed by signal {} ({})", notice.number, ::strsignal(notice.number));
    }
    if (waiting_.empty()) return true;
    const std::string& oldest = waiting_.begin()->second.where;
    if (!ending_.empty()) give_up(fmt::format("{} before it had scored {}", ending_, oldest));
    if (all_submitted &&
        std::chrono::duration<double>(Clock::now() - last_sign_).count() > timeout_seconds_) {
      give_up(
          fmt::format("has timed out, with no reply for {:g} s to {}. It must write and flush a line for "
                      "each that it reads; "
                      "if it is only slow, raise --reward-timeout or model.objective.reward_timeout_seconds",
                      timeout_seconds_, oldest));
    }
    return false;
  }

  void close() override { end_inputs(); }

 private:
  using Clock = ChildProcesses::Clock;
  using Kind = ChildProcesses::Notice::Kind;

  struct Request {
    std::string where;
    std::function<void(double)> on_reward;
  };

  void end_inputs() {
    for (int64_t copy = 0; copy < copies_; ++copy) child_.end_input(copy);
  }

  void take_reply(const std::string& line) {
    if (trimmed(line).empty()) return;
    const Json reply = unless_refused([&] { return parse_json(line, "the reply"); }).value_or(Json());
    const Json id = reply.is_object() ? reply.value("id", Json()) : Json();
    const std::optional<double> reward =
        as_reward(reply.is_object() ? reply.value("reward", Json()) : Json());
    const std::string quote = printable(line.substr(0, kLongestQuote));
    if (!id.is_number_integer() || !reward) {
      give_up(fmt::format(
          R"(printed `{}`. Each line must be JSON such as {{"id": 0, "reward": 1.0}}, with a finite reward; anything else belongs on standard error)",
          quote));
    }
    const auto request = waiting_.extract(id.get<int64_t>());
    if (!request) give_up(fmt::format("printed `{}`, but no request with that id is waiting", quote));
    last_sign_ = Clock::now();
    request.mapped().on_reward(*reward);
  }

  [[noreturn]] void give_up(const std::string& what) const {
    throw RewardFailure(fmt::format(
        "{} {}{}", name_, what,
        error_lines_.empty()
            ? ""
            : printable(fmt::format("\nIts last words:\n  {}", fmt::join(error_lines_, "\n  ")))));
  }

  std::string name_;
  double timeout_seconds_;
  int64_t copies_;
  ChildProcesses child_;
  int64_t next_id_ = 0;
  std::map<int64_t, Request> waiting_;
  Clock::time_point last_sign_;  // A request or a reply.
  std::deque<std::string> error_lines_;
  std::string ending_;
};

}  // namespace

std::unique_ptr<Scorer> make_command_scorer(const RewardPart& part, const RewardSpec& reward,
                                            const Variables& environment) {
  return std::make_unique<CommandScorer>(part, reward, environment);
}

}  // namespace braise
