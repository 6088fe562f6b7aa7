// Axes with round ticks, and curves thinned to a bounded number of points.
#include "report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "base/terminal.h"

namespace braise {
namespace {

constexpr double kWidth = 520, kHeight = 250;
constexpr double kLeft = 62, kRight = kWidth - 22, kTop = 10, kBottom = kHeight - 38;
constexpr size_t kMostPoints = 1000;
constexpr size_t kMostDots = 40;
constexpr size_t kMostMeans = 100;
constexpr size_t kFewestInAMean = 8;
constexpr size_t kFewestToSmooth = 100;
constexpr size_t kColours = 8;
// Far above any metric, and low enough that no span overflows.
constexpr double kLargestValue = 1e300;
constexpr double kLeastOnALogScale = 1e-8;

// From a round number to a round number, in about five round steps.
class Axis {
 public:
  Axis(double low, double high, double least_step) {
    const double span = std::max({high - low, std::abs(high) * 1e-3, 1e-12});
    const double decade = std::pow(10, std::floor(std::log10(span / 5)));
    for (const double multiple : {10, 5, 2, 1}) {
      if (span / (multiple * decade) <= 6) step_ = std::max(least_step, multiple * decade);
    }
    first_ = std::floor(low / step_);
    steps_ = std::max(1.0, std::ceil(high / step_ - 1e-9) - first_);
  }

  int ticks() const { return static_cast<int>(steps_) + 1; }
  double tick(int index) const { return (first_ + index) * step_; }
  double share(double value) const { return (value / step_ - first_) / steps_; }

 private:
  double step_ = 1, first_ = 0, steps_ = 1;
};

std::string label(double value) {
  const double size = std::abs(value);
  for (const auto& [unit, letter] : {std::pair(1e12, 'T'), {1e9, 'B'}, {1e6, 'M'}}) {
    if (size >= unit && size < 1000 * unit) return fmt::format("{:.5g}{}", value / unit, letter);
  }
  return size >= 10000 && size < 1e6 ? format_count(std::llround(value)) : fmt::format("{:.5g}", value);
}

}  // namespace

std::string draw_chart(const Chart& chart, const std::vector<Curve>& curves) {
  const auto scaled = [&](const Point& point) {
    const double value = std::clamp(point.value / chart.unit, -kLargestValue, kLargestValue);
    return chart.logarithmic ? std::log10(std::max(value, kLeastOnALogScale)) : value;
  };
  double last_step = 1, low = chart.from_zero ? 0 : kLargestValue, high = -kLargestValue;
  for (const Curve& curve : curves) {
    for (const Point& point : curve.points) {
      last_step = std::clamp(point.step, last_step, kLargestValue);
      low = std::min(low, scaled(point));
      high = std::max(high, scaled(point));
    }
  }
  const Axis across(0, last_step, 1);
  const Axis upward(low, high, 0);
  const auto x = [&](double step) { return kLeft + across.share(step) * (kRight - kLeft); };
  const auto y = [&](double value) { return kBottom - upward.share(value) * (kBottom - kTop); };

  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">)", kWidth, kHeight, chart.title);
  for (int index = 0; index < upward.ticks(); ++index) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4}</text>)",
        kLeft, y(upward.tick(index)), kRight, kLeft - 6,
        chart.logarithmic ? fmt::format("{:.3g}", std::pow(10, upward.tick(index)))
                          : label(upward.tick(index)));
  }
  const auto below = [&](double at, double depth, const std::string& text) {
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", at, kBottom + depth, text);
  };
  for (int index = 0; index < across.ticks(); ++index)
    below(x(across.tick(index)), 16, label(across.tick(index)));
  below((kLeft + kRight) / 2, 33, chart.across);
  const auto polyline = [&](const Series& points, const char* style) {
    svg += fmt::format(R"(<polyline class="{}" points=")", style);
    for (const Point& point : points) svg += fmt::format("{:.1f},{:.1f} ", x(point.step), y(scaled(point)));
    svg += "\"/>";
  };
  for (const Curve& curve : curves) {
    svg +=
        fmt::format("\n<g class=\"{}\"><title>{}</title>", colour_class(curve.run), escape_html(curve.name));
    const size_t count = curve.points.size();
    const bool smooths = chart.noisy && count >= kFewestToSmooth;
    polyline(extremes(curve.points, kMostPoints), smooths ? "faint" : "");
    if (smooths) polyline(averaged(curve.points, std::min(kMostMeans, count / kFewestInAMean)), "mean");
    for (const Point& point : count <= kMostDots ? curve.points : Series())
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.2"/>)", x(point.step), y(scaled(point)));
    if (curve.ringed)
      svg += fmt::format(R"(<circle class="exported" cx="{:.1f}" cy="{:.1f}" r="6"/>)", x(curve.ringed->step),
                         y(scaled(*curve.ringed)));
    for (const double step : curve.marked_steps)
      svg += fmt::format(R"(<path class="restart" d="M{:.1f} {}V{}"/>)", x(step), kTop, kBottom);
    svg += "</g>";
  }
  return svg + "</svg>";
}

std::string colour_class(size_t run) {
  return fmt::format("run{}", run % kColours);
}

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

}  // namespace braise
