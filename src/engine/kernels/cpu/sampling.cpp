// Draws a token from each row of logits without sorting it. A token's gap is how far its logit lies below the
// largest, and top-k and top-p each come down to the widest gap that is kept.
#include <algorithm>
#include <bit>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/sampling.cpp"
#include <hwy/foreach_target.h>

#include "engine/kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

constexpr float kNoGap = std::numeric_limits<float>::infinity();  // Of the lanes past a row's end.

// The sum of the `amounts` whose gap is at most `widest`. Null counts one for each.
float amount_within(const float* gaps, const float* amounts, int64_t padded, float widest) {
  Vector sum = splat(0);
  for (int64_t i = 0; i < padded; i += kLanes)
    sum = sum + hn::IfThenElseZero(load(gaps + i) <= splat(widest), amounts ? load(amounts + i) : splat(1));
  return hn::ReduceSum(kFloats, sum);
}

// The least gap up to `widest` within which the amounts reach `wanted`. Gaps are ordered as their bits are.
float gap_that_reaches(const float* gaps, const float* amounts, int64_t padded, float wanted, float widest) {
  uint32_t low = 0;
  for (auto high = std::bit_cast<uint32_t>(widest); low < high;) {
    const uint32_t middle = low + (high - low) / 2;
    if (amount_within(gaps, amounts, padded, std::bit_cast<float>(middle)) >= wanted) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return std::bit_cast<float>(low);
}

int32_t draw(const float* logits, int64_t count, uint64_t key, float temperature, int64_t top_k,
             float top_p) {
  const auto at = [&](int64_t i, float filler) HWY_ATTR {
    return i + kLanes <= count ? load(logits + i)
                               : hn::LoadNOr(splat(filler), kFloats, logits + i, count - i);
  };
  Vector largest = splat(logits[0]);
  Vector zeros = splat(0);  // NaN once a logit is not finite.
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector values = at(i, logits[0]);
    largest = hn::Max(largest, values);
    zeros = hn::MulAdd(values, splat(0), zeros);
  }
  if (hn::ReduceSum(kFloats, zeros) != 0) return -1;
  largest = hn::MaxOfLanes(kFloats, largest);
  if (temperature <= 0) {
    int64_t first = 0;
    while (hn::AllFalse(kFloats, at(first, -kNoGap) == largest)) first += kLanes;
    return static_cast<int32_t>(first + hn::FindKnownFirstTrue(kFloats, at(first, -kNoGap) == largest));
  }

  const int64_t padded = round_up(count, kLanes);
  const Scratch scratch = allocate_floats(2 * padded);
  float* const gaps = scratch.get();
  float* const weights = gaps + padded;
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vector gap = largest - at(i, -kNoGap);
    store(gap, gaps + i);
    store(exponential(gap / splat(-temperature)), weights + i);
  }
  float widest = std::numeric_limits<float>::max();
  if (top_k > 0 && top_k < count)
    widest = gap_that_reaches(gaps, nullptr, padded, static_cast<float>(top_k), widest);
  if (top_p < 1)
    widest =
        gap_that_reaches(gaps, weights, padded, top_p * amount_within(gaps, weights, padded, widest), widest);

  int32_t winner = 0;
  float best = 0;
  for (int32_t id = 0; id < count; ++id) {
    if (gaps[id] > widest || weights[id] <= best * race_uniform(key, id)) continue;
    if (const float speed = weights[id] / race_time(key, id); speed > best) {
      best = speed;
      winner = id;
    }
  }
  return winner;
}

void sample(int32_t* ids, const Matrix& logits, const int64_t* keys, float temperature, int64_t top_k,
            float top_p) {
  parallel_for(logits.rows, row_grain(logits.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row)
      ids[row] = draw(logits.row(row).floats(), logits.columns, keys[row], temperature, top_k, top_p);
  });
}

}  // namespace

}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void sample(int32_t* ids, const Matrix& logits, const int64_t* keys, float temperature, int64_t top_k,
            float top_p) {
  BRAISE_DISPATCH(sample, ids, logits, keys, temperature, top_k, top_p);
}

}  // namespace braise::cpu
#endif
