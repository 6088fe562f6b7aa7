// Reads metrics.jsonl, and thins long series for drawing.
#include "report/history.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <span>

#include "base/error.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

constexpr std::streamsize kLongestLine = 1 << 20;
constexpr const char* kFields[] = {
    "loss",      "val_loss", "val_reward",    "base_val_loss",     "base_val_reward",
    "grad_norm", "lr",       "tokens",        "tokens_per_second", "peak_memory_bytes",
    "reward",    "accuracy", "margin",        "val_accuracy",      "base_val_accuracy",
    "kl",        "entropy",  "answer_length", "equal_groups"};

void add_line(History& history, const Json& line) {
  const double step = line["step"];
  if (line.contains("skipped") && line["skipped"] == true)
    history.skipped_steps.push_back(std::llround(step));
  for (const char* field : kFields) {
    if (line.contains(field) && line[field].is_number()) history.series[field].push_back({step, line[field]});
  }
}

template <typename Visit>
void for_each_stretch(const Series& series, size_t count, const Visit& visit) {
  for (size_t index = 0; index < count; ++index) {
    const size_t begin = series.size() * index / count;
    visit(std::span(series).subspan(begin, series.size() * (index + 1) / count - begin));
  }
}

}  // namespace

const Series& History::of(const std::string& field) const {
  static const Series kNone;
  const auto found = series.find(field);
  return found == series.end() ? kNone : found->second;
}

History read_history(const fs::path& run_dir) {
  History history{.name = fs::weakly_canonical(run_dir).filename(),
                  .folder = run_dir,
                  .record = read_run_record(run_dir)};
  const fs::path path = run_dir / kMetricsFile;
  std::ifstream file(path, std::ios::binary);
  if (!file && fs::exists(path)) refuse("cannot read {}", path.string());
  std::string text(kLongestLine, '\0');
  for (int64_t number = 1; file.getline(text.data(), kLongestLine) || (file.gcount() > 0 && !file.eof());
       ++number) {
    if (file.fail()) refuse("{}:{}: the line is longer than the limit of 1 MB", path.string(), number);
    const std::string_view written =
        std::string_view(text).substr(0, text.find('\0'));  // Where getline() ended it.
    if (written.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const Json line = Json::parse(written, nullptr, /*allow_exceptions=*/false);
    if (line.is_object() && line.contains("step") && line["step"].is_number()) {
      add_line(history, line);
    } else if (!file.eof() || written.find('\r') != std::string_view::npos) {
      // Only a last line that the engine is still writing may be cut short.
      refuse("{}:{}: this is not a line of metrics in UTF-8; restore the file, or remove the line",
             path.string(), number);
    }
  }
  history.outcome = read_outcome(run_dir);
  const Series& rates = history.of("lr");
  if (history.outcome && (rates.empty() || std::llround(rates.back().step) != history.outcome->last_step))
    history.outcome.reset();
  return history;
}

Series averaged(const Series& series, size_t most) {
  if (series.size() <= most) return series;
  Series means;
  for_each_stretch(series, most, [&](std::span<const Point> stretch) {
    Point& mean = means.emplace_back();
    for (const Point& point : stretch) {
      mean.step += point.step / static_cast<double>(stretch.size());
      mean.value += point.value / static_cast<double>(stretch.size());
    }
  });
  return means;
}

Series extremes(const Series& series, size_t most) {
  if (series.size() <= most) return series;
  Series kept;
  for_each_stretch(series, most / 2, [&](std::span<const Point> stretch) {
    const auto [low, high] = std::ranges::minmax_element(stretch, {}, &Point::value);
    kept.push_back(*std::min(low, high));
    kept.push_back(*std::max(low, high));
  });
  return kept;
}

}  // namespace braise
