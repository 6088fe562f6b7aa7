// Means of rewards, with their 95% intervals.
#pragma once

#include <span>

namespace braise {

struct Estimate {
  double mean = 0, low = 0, high = 0;
};

// Of independent values, at least one. Wilson's interval if each is 0 or 1, and otherwise Student's, which
// for a single value has no width.
Estimate estimate_mean(std::span<const double> values);

// Of first - second, record by record. For values of 0 and 1 it has the interval of Agresti and Min (2005),
// which keeps a width when the two never differ.
Estimate estimate_difference(std::span<const double> first, std::span<const double> second);

}  // namespace braise
