// Operations on weights, their gradients and the optimizer's state. Memory bandwidth bounds most of them.
#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/parameters.cpp"
#include <hwy/foreach_target.h>

// Headers from here on are included once for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "engine/kernels/cpu/vectors.h"
#include "engine/kernels/nf4_tables.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

// Long runs keep the hardware's prefetchers busy.
constexpr int64_t kStreamGrain = 4 * kGrain;

void embedding_backward(const Matrix& weight_gradient, const Matrix& gradient, std::span<const int32_t> ids,
                        const int32_t* offsets, const int32_t* tokens) {
  parallel_for(std::ssize(ids), row_grain(gradient.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    const int64_t width = gradient.columns;
    for (int64_t group = begin; group < end; ++group) {
      const Values to = weight_gradient.row(ids[group]);
      for (int64_t member = offsets[group]; member < offsets[group + 1]; ++member) {
        const Values from = gradient.row(tokens[member]);
        for (int64_t i = 0; i < width; i += kLanes)
          store(load(to, i, width) + load(from, i, width), to, i, width);
      }
    }
  });
}

double sum_of_squares(Values values, int64_t count) {
  std::vector<double> totals(divide_up(count, kStreamGrain));
  parallel_for(count, kStreamGrain, [&](int64_t begin, int64_t end) HWY_ATTR {
    const hn::ScalableTag<double> doubles;
    auto lower_sum = hn::Zero(doubles);
    auto upper_sum = hn::Zero(doubles);
    for (int64_t i = begin; i < end; i += kLanes) {
      const Vector x = load(values, i, end);
      const auto lower = hn::PromoteLowerTo(doubles, x);
      const auto upper = hn::PromoteUpperTo(doubles, x);
      lower_sum = hn::MulAdd(lower, lower, lower_sum);
      upper_sum = hn::MulAdd(upper, upper, upper_sum);
    }
    totals[begin / kStreamGrain] = hn::ReduceSum(doubles, lower_sum + upper_sum);
  });
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

void adamw_run(AdamArrays arrays, AdamFactors factors, float clip, int64_t begin, int64_t end) {
#pragma omp simd
  for (int64_t i = begin; i < end; ++i) {
    adamw_element(factors, arrays.gradient[i] * clip, arrays.master[i], arrays.exp_avg[i],
                  arrays.exp_avg_sq[i]);
    arrays.gradient[i] = 0;
  }
  if (!arrays.weight) return;
  for (int64_t i = begin; i < end; i += kLanes)
    store(load(Values{arrays.master}, i, end), arrays.weight, i, end);
}

void adamw(const AdamArrays& arrays, const AdamFactors& factors, float clip) {
  parallel_for(arrays.count, kStreamGrain,
               [&](int64_t begin, int64_t end) HWY_ATTR { adamw_run(arrays, factors, clip, begin, end); });
}

constexpr int64_t kNormalWords = 64;

// random_normal for both positions of each of kNormalWords words.
void normal_pairs(float* values, uint64_t key, int64_t first_word, float stddev) {
  float uniforms[kNormalWords];
  float angles[kNormalWords];
  for (int64_t i = 0; i < kNormalWords; ++i) {
    const uint64_t word = random_word(key, first_word + i);
    uniforms[i] = normal_uniform(word);
    angles[i] = normal_angle(word);
  }
  for (int64_t i = 0; i < kNormalWords; i += kLanes) {
    const Vector radius = hn::Sqrt(splat(-2) * hn::Log(kFloats, load(uniforms + i)));
    Vector sine;
    Vector cosine;
    hn::SinCos(kFloats, load(angles + i), sine, cosine);
    hn::StoreInterleaved2(radius * cosine * splat(stddev), radius * sine * splat(stddev), kFloats,
                          values + 2 * i);
  }
}

void fill_normal(float* values, int64_t count, uint64_t key, int64_t first, float stddev) {
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) HWY_ATTR {
    float drawn[2 * kNormalWords];
    for (int64_t i = begin; i < end;) {
      const int64_t skipped = (first + i) % 2;
      const int64_t taken = std::min(2 * kNormalWords - skipped, end - i);
      normal_pairs(drawn, key, (first + i) / 2, stddev);
      std::copy_n(drawn + skipped, taken, values + i);
      i += taken;
    }
  });
}

// The two levels that each byte of codes stands for.
constexpr auto kLevelPairs = [] {
  std::array<std::array<float, 2>, 256> pairs{};
  for (int code = 0; code < 256; ++code)
    pairs[code] = {kNf4Tables.levels[code / 16], kNf4Tables.levels[code % 16]};
  return pairs;
}();

}  // namespace

// Levels are looked up for many blocks before any is scaled: a vector load stalls on small stores just made.
void nf4_dequantize_run(Values out, const Nf4Arrays& quantized, int64_t begin, int64_t end) {
  float levels[kNf4Run];
  const int64_t count = end - begin;
#pragma GCC unroll 8
  for (int64_t i = 0; i < (count + 1) / 2; ++i) {
    std::memcpy(levels + 2 * i, kLevelPairs[quantized.codes[begin / 2 + i]].data(), 2 * sizeof(float));
  }
  for (int64_t first = 0; first < count; first += kNf4Block) {
    const int64_t block = (begin + first) / kNf4Block;
    const Vector scale = splat(kNf4Tables.scale_levels[quantized.scale_codes[block]] *
                                   quantized.scale_scales[block / kNf4ScaleBlock] +
                               quantized.scale_offset);
    for (int64_t i = first; i < std::min(first + kNf4Block, count); i += kLanes) {
      store(load(Values{levels}, i, count) * scale, out, i, count);
    }
  }
}

namespace {

void nf4_dequantize(Values out, int64_t count, const Nf4Arrays& quantized) {
  static_assert(kGrain % kNf4Run == 0);
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t first = begin; first < end; first += kNf4Run) {
      nf4_dequantize_run(out + first, quantized, first, std::min(first + kNf4Run, end));
    }
  });
}

}  // namespace
}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void embedding_backward(const Matrix& weight_gradient, const Matrix& gradient, std::span<const int32_t> ids,
                        const int32_t* offsets, const int32_t* tokens) {
  BRAISE_DISPATCH(embedding_backward, weight_gradient, gradient, ids, offsets, tokens);
}

double sum_of_squares(Values values, int64_t count) {
  BRAISE_DISPATCH(sum_of_squares, values, count);
}

void adamw(const AdamArrays& arrays, const AdamFactors& factors, float clip) {
  BRAISE_DISPATCH(adamw, arrays, factors, clip);
}

void fill_normal(float* values, int64_t count, uint64_t key, int64_t first, float stddev) {
  BRAISE_DISPATCH(fill_normal, values, count, key, first, stddev);
}

void nf4_dequantize(Values out, int64_t count, const Nf4Arrays& quantized) {
  BRAISE_DISPATCH(nf4_dequantize, out, count, quantized);
}

}  // namespace braise::cpu
#endif
