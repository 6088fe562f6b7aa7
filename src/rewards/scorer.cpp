// The two scorers. A command reads one request a line, and may reply in any order.
#include "rewards/scorer.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <deque>

#include "base/strings.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "rewards/presets.h"

namespace braise {
namespace {

constexpr size_t kLongestReply = size_t{1} << 20;
constexpr size_t kLongestQuote = 200;
constexpr size_t kErrorLinesShown = 8;
constexpr auto kTimeToExit = std::chrono::seconds(2);

class PresetScorer : public Scorer {
 public:
  explicit PresetScorer(std::string preset) : preset_(std::move(preset)) {}

  void submit(const Question& question, const std::string& answer, OnReward on_reward) override {
    on_reward(is_right(preset_, answer, question) ? 1 : 0);
  }

 private:
  std::string preset_;
};

// The bytes of images are left out, since JSON cannot hold them.
Json without_binary(const Json& value) {
  if (value.is_binary() ||
      (value.is_string() && find_invalid_utf8(value.get_ref<const std::string&>()) != std::string::npos))
    return nullptr;
  if (!value.is_structured()) return value;
  Json copy = value;
  for (Json& inner : copy) inner = without_binary(inner);
  return copy;
}

class CommandScorer : public Scorer {
 public:
  CommandScorer(const RewardSpec& reward, const std::map<std::string, std::string>& environment)
      : reward_(reward) {
    const std::optional<fs::path> program =
        find_program(reward.command.front(), environment.contains("PATH") ? environment.at("PATH") : "");
    if (!program) refuse("the reward command `{}` names no program that is there and can be run", name());
    ProcessSpec process{.arguments = reward.command,
                        .environment = environment,
                        .takes_more_input = true,
                        .longest_line = kLongestReply};
    process.arguments.front() = *program;
    process.environment["PYTHONUNBUFFERED"] = "1";
    child_.start(process);
  }

  // A command may have work of its own to finish once its input ends.
  ~CommandScorer() override {
    child_.end_input(0);
    try {
      const auto deadline = Clock::now() + kTimeToExit;
      while (waiting_.empty() && child_.any_running() &&
             child_.next(nullptr, deadline).kind != Kind::kDeadline && Clock::now() < deadline)
        continue;
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it is killed next
    }
  }

  void submit(const Question& question, const std::string& answer, OnReward on_reward) override {
    const Json request = {{"id", next_id_},
                          {"prompt", question.prompt},
                          {"completion", answer},
                          {"record", without_binary(question.record)}};
    child_.send(0, json_text(request) + "\n");
    waiting_[next_id_++] = {question.where, std::move(on_reward)};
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
        std::chrono::duration<double>(Clock::now() - last_sign_).count() > reward_.timeout_seconds) {
      give_up(
          fmt::format("has timed out, with no reply for {:g} s to {}. It must write and flush a line for "
                      "each that it reads; "
                      "if it is only slow, raise --reward-timeout or model.objective.reward_timeout_seconds",
                      reward_.timeout_seconds, oldest));
    }
    return false;
  }

  void close() override { child_.end_input(0); }

 private:
  using Clock = ChildProcesses::Clock;
  using Kind = ChildProcesses::Notice::Kind;

  struct Request {
    std::string where;
    OnReward on_reward;
  };

  std::string name() const {
    const std::vector<std::string>& words = reward_.command;
    return words.size() == 3 && words[1] == "-c" && words[0] == "/bin/sh"
               ? words[2]
               : fmt::format("{}", fmt::join(words, " "));
  }

  void take_reply(const std::string& line) {
    if (trimmed(line).empty()) return;
    const Json reply = unless_refused([&] { return parse_json(line, "the reply"); }).value_or(Json());
    const Json id = reply.is_object() ? reply.value("id", Json()) : Json();
    const Json reward = reply.is_object() ? reply.value("reward", Json()) : Json();
    const std::string quote = printable(line.substr(0, kLongestQuote));
    if (!id.is_number_integer() ||
        !(reward.is_boolean() || (reward.is_number() && std::isfinite(reward.get<double>())))) {
      give_up(fmt::format(
          R"(printed `{}`. Each line must be JSON such as {{"id": 0, "reward": 1.0}}, with a finite reward; anything else belongs on standard error)",
          quote));
    }
    const auto request = waiting_.extract(id.get<int64_t>());
    if (!request) give_up(fmt::format("printed `{}`, but no request with that id is waiting", quote));
    last_sign_ = Clock::now();
    request.mapped().on_reward(reward.is_boolean() ? static_cast<double>(reward.get<bool>())
                                                   : reward.get<double>());
  }

  [[noreturn]] void give_up(const std::string& what) const {
    throw RewardFailure(fmt::format(
        "the reward command `{}` {}{}", name(), what,
        error_lines_.empty()
            ? ""
            : printable(fmt::format("\nIts last words:\n  {}", fmt::join(error_lines_, "\n  ")))));
  }

  RewardSpec reward_;
  ChildProcesses child_;
  int64_t next_id_ = 0;
  std::map<int64_t, Request> waiting_;
  Clock::time_point last_sign_;  // A request or a reply.
  std::deque<std::string> error_lines_;
  std::string ending_;
};

}  // namespace

std::unique_ptr<Scorer> make_scorer(const RewardSpec& reward,
                                    const std::map<std::string, std::string>& environment) {
  if (reward.command.empty()) return std::make_unique<PresetScorer>(reward.preset);
  return std::make_unique<CommandScorer>(reward, environment);
}

void check_can_score(const RewardSpec& reward, std::span<const Question> questions) {
  for (const Question& question : questions) {
    const std::string obstacle = reward.command.empty() ? obstacle_to_scoring(reward.preset, question) : "";
    if (!obstacle.empty())
      refuse("{}: the reward `{}` cannot score this record, since {}", question.where, reward.preset,
             obstacle);
  }
}

}  // namespace braise
