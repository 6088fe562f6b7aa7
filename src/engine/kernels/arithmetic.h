// Per-element arithmetic that CPU and CUDA kernels share, so that it is tested on every machine.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/random.h"

namespace braise {

// The two uniform values in a word: one in (0, 1], and an angle.
BRAISE_SHARED float normal_uniform(uint64_t word) {
  return static_cast<float>((word >> 40) + 1) * 0x1p-24F;
}
BRAISE_SHARED float normal_angle(uint64_t word) {
  return static_cast<float>(word & 0xffffff) * (0x1p-24F * 6.2831853F);
}

// A standard normal value (Box-Muller). Each word gives the values at positions 2k and 2k + 1.
BRAISE_SHARED float random_normal(uint64_t key, uint64_t position) {
  const uint64_t word = random_word(key, position / 2);
  const float radius = sqrtf(-2.0F * logf(normal_uniform(word)));
  const float angle = normal_angle(word);
  return radius * (position % 2 == 0 ? cosf(angle) : sinf(angle));
}

// Dropout keeps column c of a token if dropout_word(dropout_token_key(key, token), c) >=
// dropout_threshold(rate). The per-element part is 32-bit, which SIMD units multiply quickly.
BRAISE_SHARED uint64_t dropout_token_key(uint64_t key, int64_t token_number) {
  return random_word(key, static_cast<uint64_t>(token_number));
}

BRAISE_SHARED uint32_t dropout_word(uint64_t token_key, uint32_t column) {
  uint32_t word = static_cast<uint32_t>(token_key) + column * 0x9e3779b9U;
  word = (word ^ (word >> 16)) * 0x85ebca6bU;
  word ^= static_cast<uint32_t>(token_key >> 32);
  word = (word ^ (word >> 13)) * 0xc2b2ae35U;
  return word ^ (word >> 16);
}

// For a rate in [0, 1).
BRAISE_SHARED uint32_t dropout_threshold(double rate) {
  return static_cast<uint32_t>(rate * 0x1p32);
}

// A token is drawn by a race: each id has an exponential time, divided by its weight, and the first to arrive
// wins. So no sum's order decides a draw. race_uniform() is never above the time, and is cheaper.
BRAISE_SHARED float race_uniform(uint64_t key, uint32_t id) {
  const float uniform = (static_cast<float>(dropout_word(key, id)) + 0.5F) * 0x1p-32F;
  return uniform < 1 ? uniform : 1 - 0x1p-24F;
}
BRAISE_SHARED float race_time(uint64_t key, uint32_t id) {
  return -log1pf(-race_uniform(key, id));
}

inline constexpr int64_t kPageTokens = 16;  // In a page of the KV cache.
// Paged attention takes a sequence's keys in chunks of this many, side by side, and then joins the results.
inline constexpr int64_t kKeyChunk = 256;

// Where a matrix's rows start among the values of a quantized tensor; each start is that of a block. The
// tensor's rows form groups, and the matrix goes through `group_rows` of each, from its `first_row` on.
struct Nf4Rows {
  int64_t first_value, stride, first_row, group_rows, group_stride;
};
BRAISE_SHARED int64_t start_of_row(const Nf4Rows& rows, int64_t row) {
  const int64_t at = rows.first_row + row;
  return rows.first_value + at / rows.group_rows * rows.group_stride + at % rows.group_rows * rows.stride;
}

// The constants of one AdamW step, worked out in double precision on the host.
struct AdamFactors {
  float beta1_rest, beta2, beta2_rest;  // rest: 1 - beta
  float decay;                          // 1 - rate * weight_decay
  float step_size;                      // rate / (1 - beta1^step)
  float inverse_correction;             // 1 / sqrt(1 - beta2^step)
  float epsilon;
  float clip_norm;
};

struct AdamStep;
AdamFactors adam_factors(const AdamStep& step);

// What gradients are multiplied by, as in torch's clip_grad_norm_.
BRAISE_SHARED float clip_factor(double squared_norm, float clip_norm) {
  return clip_norm > 0 ? fminf(1.0F, clip_norm / (static_cast<float>(sqrt(squared_norm)) + 1e-6F)) : 1.0F;
}

BRAISE_SHARED void adamw_element(const AdamFactors& factors, float gradient, float& master, float& exp_avg,
                                 float& exp_avg_sq) {
  exp_avg += factors.beta1_rest * (gradient - exp_avg);
  exp_avg_sq = factors.beta2 * exp_avg_sq + factors.beta2_rest * gradient * gradient;
  const float denominator = sqrtf(exp_avg_sq) * factors.inverse_correction + factors.epsilon;
  master = master * factors.decay - factors.step_size * exp_avg / denominator;
}

}  // namespace braise
