// Computes the angles with the same fp32 roundings as transformers.
#include "arch/rotary.h"

#include <cmath>
#include <numbers>

namespace braise {

// Released models were trained with frequencies and angles rounded to fp32. At distant positions that
// rounding is a visible part of the angle, so we round at the same points.
float rotary_frequency(const RotarySpec& rotary, int64_t pair) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(rotary.dim);
  const float base = 1 / static_cast<float>(std::pow(rotary.theta, static_cast<double>(exponent)));
  if (!rotary.scaling) return base;

  // Waves that turn often within the original context stay, slow ones are stretched, and those between are
  // blended.
  const RopeScaling& scaling = *rotary.scaling;
  const float wavelength = 2 * std::numbers::pi_v<float> / base;
  const float turns = static_cast<float>(scaling.original_max_position_embeddings) / wavelength;
  const auto factor = static_cast<float>(scaling.factor);
  if (turns > scaling.high_freq_factor) return base;
  if (turns < scaling.low_freq_factor) return base / factor;
  const float blend = (turns - static_cast<float>(scaling.low_freq_factor)) /
                      static_cast<float>(scaling.high_freq_factor - scaling.low_freq_factor);
  return (1 - blend) * base / factor + blend * base;
}

std::vector<float> rotary_table(const RotarySpec& rotary, int64_t positions) {
  const int64_t pairs = rotary.dim / 2;
  std::vector<float> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) frequencies[pair] = rotary_frequency(rotary, pair);
  std::vector<float> table(positions * rotary.dim);
  for (int64_t position = 0; position < positions; ++position) {
    float* row = &table[position * rotary.dim];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = static_cast<float>(std::cos(angle));
      row[pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

}  // namespace braise
