// Supervises the racing child and caches its results. The recipe and the checkpoint outrank a race.
#include "engine/train/startup/path_choice.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/error.h"
#include "base/hash.h"
#include "base/system/activity.h"
#include "base/system/process.h"

namespace braise {
namespace {

// A smaller gain may be noise, and is not worth using a less tested path.
constexpr double kWinningSpeed = 1.03;

RaceResult read_result(const Json& event) {
  return {event.value("problem", ""), event.value("old_seconds", 0.0), event.value("new_seconds", 0.0)};
}

fs::path cache_file(const RaceChild& child, const std::string& path) {
  return child.cache_dir / (hash_hex(path + json_text(child.request)) + ".json");
}

// Without the cache, a close race could go the other way next time, and change the same command's results.
std::optional<RaceResult> cached_result(const RaceChild& child, const std::string& path) {
  if (child.cache_dir.empty()) return std::nullopt;
  try {
    const RaceResult result = read_result(read_json(cache_file(child, path)));
    return result.new_seconds > 0 ? std::optional(result) : std::nullopt;
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// False if the folder cannot be written, which costs only another race.
bool cache_result(const RaceChild& child, const std::string& path, const Json& event) {
  try {
    if (!child.cache_dir.empty()) write_json(cache_file(child, path), event);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Adds the result of at least the first path, unless it returns a signal that came meanwhile.
int run_child(const RaceChild& child, std::vector<std::string>& paths, RaceResults& results) {
  using Kind = ChildProcesses::Notice::Kind;
  const SignalQueue signals;
  ChildProcesses processes;
  Json request = child.request;
  request["paths"] = paths;
  processes.start({.arguments = child.command, .input = json_text(request)});
  auto deadline = ChildProcesses::Clock::now() + child.limit_for_each;
  std::string last_error_line;
  while (!paths.empty()) {
    const ChildProcesses::Notice notice = processes.next(&signals, deadline);
    RaceResult result;
    if (notice.kind == Kind::kSignal) return notice.number;
    if (notice.kind == Kind::kErrorLine) {
      last_error_line = ": " + notice.line;
      continue;
    }
    if (notice.kind == Kind::kOutputLine) {
      const Json event = Json::parse(notice.line, nullptr, /*allow_exceptions=*/false);
      if (!event.is_object() || event.value("event", "") != "race") continue;
      result = read_result(event);
      if (result.problem.empty()) cache_result(child, paths.front(), event);
    } else if (notice.kind == Kind::kDeadline) {
      result.problem = "its race did not end in time";
    } else if (notice.kind == Kind::kKilled) {
      result.problem = fmt::format("its race crashed ({}){}", ::strsignal(notice.number), last_error_line);
    } else {
      result.problem = fmt::format("its race ended with status {}{}", notice.number, last_error_line);
    }
    results[paths.front()] = result;
    paths.erase(paths.begin());
    note_progress();
    if (!result.problem.empty()) break;
    deadline = ChildProcesses::Clock::now() + child.limit_for_each;
  }
  return 0;
}

struct Settled {
  bool chosen;
  const char* reason;
};

// Nothing if only a race can tell.
std::optional<Settled> settled_before(const PathOptions& options, const std::string& path) {
  if (const auto found = options.forced.find(path); found != options.forced.end())
    return Settled{found->second, "model.fast_paths says so"};
  if (const auto found = options.stored.find(path); found != options.stored.end())
    return Settled{found->second, "as earlier in the run"};
  if (options.deterministic) return Settled{false, "trainer.deterministic rules out a race"};
  return std::nullopt;
}

}  // namespace

RaceResults run_races(const RaceChild& child, std::vector<std::string> paths) {
  RaceResults results;
  for (const std::string& path : paths) {
    if (const std::optional<RaceResult> known = cached_result(child, path)) results[path] = *known;
  }
  std::erase_if(paths, [&](const std::string& path) { return results.contains(path); });
  while (!paths.empty()) {
    if (const int signal = run_child(child, paths, results)) {
      std::raise(signal);
      break;
    }
  }
  return results;
}

Json choose_paths(const PathOptions& options,
                  const std::function<RaceResults(const std::vector<std::string>&)>& race) {
  std::vector<std::string> decided, entrants;
  for (const std::string& path : options.usable) {
    const bool is_promising = std::ranges::count(options.promising, path) > 0;
    if (!is_promising && !options.forced.contains(path) && !options.stored.contains(path)) continue;
    decided.push_back(path);
    const std::optional<Settled> settled = settled_before(options, path);
    if (!settled || settled->chosen) entrants.push_back(path);
  }
  const RaceResults results = entrants.empty() ? RaceResults() : race(entrants);

  Json choices = Json::array();
  for (const std::string& path : decided) {
    const std::optional<Settled> settled = settled_before(options, path);
    if (settled && !settled->chosen) {
      choices.push_back({{"path", path}, {"chosen", false}, {"reason", settled->reason}});
      continue;
    }
    if (!results.contains(path)) continue;
    const auto& [problem, old_seconds, new_seconds] = results.at(path);
    if (!problem.empty() && options.forced.contains(path)) {
      fail(
          "model.fast_paths.{} is true, but that path failed its check on this device: {}. Leave the key out",
          path, problem);
    }
    if (!problem.empty()) {
      choices.push_back(
          {{"path", path}, {"chosen", false}, {"reason", "it failed its check"}, {"problem", problem}});
      continue;
    }
    const double speed = old_seconds / new_seconds;
    choices.push_back({{"path", path},
                       {"chosen", settled || speed >= kWinningSpeed},
                       {"reason", settled ? settled->reason : fmt::format("{:.2f} times as fast", speed)},
                       {"old_seconds", old_seconds},
                       {"new_seconds", new_seconds}});
  }
  return choices;
}

}  // namespace braise
