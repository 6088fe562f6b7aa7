// Line charts, as inline SVG or as text for a terminal.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "report/history.h"

namespace braise {

struct Curve {
  std::string name;
  size_t run = 0;  // Picks the style sheet's class for its colour.
  Series points;
  std::vector<double> marked_steps;
  std::optional<Point> ringed;  // The step that was exported.
};

struct Chart {
  const char* title;
  double unit = 1;  // Values are divided by it.
  bool from_zero = true;
  bool noisy = false;  // A long curve is then drawn faintly, under its running mean.
  const char* across = "step";
  bool logarithmic = false;
};

// An SVG element.
std::string draw_chart(const Chart& chart, const std::vector<Curve>& curves);

std::string colour_class(size_t run);

// For an element's content or a quoted attribute.
std::string escape_html(std::string_view text);

// Lines of plain ASCII, at most 78 columns wide. Empty with fewer than two points.
std::string plot_in_text(const std::string& title, const Series& series);

}  // namespace braise
