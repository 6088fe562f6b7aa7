// The formulas of the three intervals.
#include "rewards/estimates.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace braise {
namespace {

constexpr double kNormalQuantile = 1.959964;

// Student's 97.5% quantile: exact for few degrees of freedom, and then by Fisher's expansion.
double student_quantile(size_t freedom) {
  constexpr std::array kFirst = {0.0, 12.706, 4.303, 3.182, 2.776, 2.571, 2.447};
  if (freedom < kFirst.size()) return kFirst[freedom];
  const auto inverse = 1 / static_cast<double>(freedom);
  return kNormalQuantile + inverse * (2.37228 + inverse * (2.8225 + inverse * 2.556));
}

bool are_verdicts(std::span<const double> values) {
  return std::ranges::all_of(values, [](double value) { return value == 0 || value == 1; });
}

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

Estimate by_student(std::span<const double> values) {
  const auto count = static_cast<double>(values.size());
  const double mean = mean_of(values);
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  const double margin =
      student_quantile(values.size() - 1) * std::sqrt(squares / std::max(1.0, count - 1) / count);
  return {mean, mean - margin, mean + margin};
}

}  // namespace

Estimate estimate_mean(std::span<const double> values) {
  if (!are_verdicts(values)) return by_student(values);
  const auto count = static_cast<double>(values.size());
  const double share = mean_of(values);
  const double weight = kNormalQuantile * kNormalQuantile / count;
  const double centre = (share + weight / 2) / (1 + weight);
  const double margin =
      kNormalQuantile * std::sqrt((share * (1 - share) + weight / 4) / count) / (1 + weight);
  return {share, std::clamp(centre - margin, 0.0, share), std::clamp(centre + margin, share, 1.0)};
}

Estimate estimate_difference(std::span<const double> first, std::span<const double> second) {
  std::vector<double> differences(first.size());
  std::ranges::transform(first, second, differences.begin(), std::minus<>());
  if (!are_verdicts(first) || !are_verdicts(second)) return by_student(differences);
  // Half a record is added to each of the four outcomes.
  const double count = static_cast<double>(first.size()) + 2;
  const double wins = static_cast<double>(std::ranges::count(differences, 1)) + 0.5;
  const double losses = static_cast<double>(std::ranges::count(differences, -1)) + 0.5;
  const double margin =
      kNormalQuantile * std::sqrt(wins + losses - (wins - losses) * (wins - losses) / count) / count;
  const double centre = (wins - losses) / count;
  return {mean_of(differences), std::max(-1.0, centre - margin), std::min(1.0, centre + margin)};
}

}  // namespace braise
