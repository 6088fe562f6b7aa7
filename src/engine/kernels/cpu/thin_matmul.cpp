// Products of a few rows with a large weight, as in a decoding step. The weight is read once, as it lies,
// while its next rows are fetched from memory.
#include <hwy/cache_control.h>

#include <algorithm>
#include <optional>

#include "engine/kernels/cpu/shared_work.h"
#include "engine/kernels/nf4_tables.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/thin_matmul.cpp"
#include <hwy/foreach_target.h>

#include "engine/kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

// Sums are taken in parts no deeper than this, so that kDotRows rows of the weight stay in the L1 cache.
constexpr int64_t kDeepestPart = 768;
// An item of work is a block of the result of this size.
constexpr int64_t kBlockRows = 48;
constexpr int64_t kBlockColumns = 64;
// Multiply-adds below which a second thread does not pay.
constexpr int64_t kThreadWork = 1 << 15;
// Enough in each step of a tile to fetch as many bytes as it reads of an fp32 weight.
constexpr int64_t kPrefetches = kDotRows * kLanes / kLineFloats;
static_assert(kDeepestPart <= kNf4Run && kDeepestPart % kNf4Block == 0);

constexpr hn::FixedTag<float, 4> kQuad;

template <typename Tag>
HWY_INLINE hn::Vec<decltype(kQuad)> sum_of_quads(Tag /*tag*/, hn::Vec<Tag> values) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return values;
  } else {
    const hn::Half<Tag> half;
    return sum_of_quads(half, hn::LowerHalf(half, values) + hn::UpperHalf(half, values));
  }
}

// The sum of each vector's lanes.
HWY_INLINE hn::Vec<decltype(kQuad)> totals(Vector a, Vector b, Vector c, Vector d) {
  const Vector ac = hn::InterleaveLower(kFloats, a, c) + hn::InterleaveUpper(kFloats, a, c);
  const Vector bd = hn::InterleaveLower(kFloats, b, d) + hn::InterleaveUpper(kFloats, b, d);
  return sum_of_quads(kFloats, hn::InterleaveLower(kFloats, ac, bd) + hn::InterleaveUpper(kFloats, ac, bd));
}

// Takes the inputs from `first` on, and returns how far it has moved `ahead`.
template <int64_t kInputs, bool kBf16>
HWY_INLINE const char* add_tile(const Dots& dots, int64_t first, const char* ahead, int64_t advance) {
  Vector sums[kInputs][kDotRows];
#pragma GCC unroll 24
  for (int64_t i = 0; i < kInputs * kDotRows; ++i) sums[i / kDotRows][i % kDotRows] = splat(0);
  const int64_t row_stride = dots.row_stride;
  const float* inputs = dots.inputs + first * dots.depth;
  Values rows{dots.rows.data, kBf16};
  for (const float* const end = inputs + kInputs * dots.depth; inputs < end;
       inputs += kInputs * kLanes, rows = rows + kLanes) {
    Vector x[kInputs];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kInputs; ++i) x[i] = load(inputs + i * kLanes);
#pragma GCC unroll 4
    for (int64_t j = 0; j < kDotRows; ++j) {
      const Vector row = load(rows + j * row_stride);
#pragma GCC unroll 6
      for (int64_t i = 0; i < kInputs; ++i) sums[i][j] = hn::MulAdd(x[i], row, sums[i][j]);
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < kPrefetches; ++i, ahead += advance) hwy::Prefetch(ahead);
  }
#pragma GCC unroll 6
  for (int64_t i = 0; i < kInputs; ++i) {
    float* const to = dots.sums + (first + i) * dots.sums_stride;
    hn::StoreU(hn::LoadU(kQuad, to) + totals(sums[i][0], sums[i][1], sums[i][2], sums[i][3]), kQuad, to);
  }
  return ahead;
}

template <int64_t kInputs, bool kBf16>
HWY_INLINE void add_tiles(const Dots& dots, int64_t first, const char* ahead, int64_t advance) {
  for (; first + kInputs <= dots.count; first += kInputs)
    ahead = add_tile<kInputs, kBf16>(dots, first, ahead, advance);
  if constexpr (kInputs > 1) add_tiles<kInputs - 1, kBf16>(dots, first, ahead, advance);
}

// out = alpha * x weight^T, added to `out` if `accumulate`.
class ThinProduct {
 public:
  ThinProduct(const Matrix& out, const Matrix& x, const ThinWeight& weight, bool accumulate, float alpha)
      : out_(out),
        weight_(weight),
        accumulate_(accumulate),
        alpha_(alpha),
        depth_(x.columns),
        part_(round_up(divide_up(depth_, divide_up(depth_, kDeepestPart)), kNf4Block)),
        is_bf16_(weight.values ? weight.values.values.is_bf16 : x.values.is_bf16),
        padded_(round_up(depth_, kLanes)),
        inputs_(allocate_floats(x.rows * padded_)) {
    for (int64_t row = 0; row < x.rows; row += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, x.rows - row);
      for (int64_t first = 0; first < depth_; first += part_)
        pack_dot_inputs(inputs_of(row, rows, first),
                        x.block(row, rows, first, std::min(part_, depth_ - first)));
    }
  }

  void run() const {
    const int64_t row_blocks = divide_up(out_.rows, kBlockRows);
    const int64_t workers =
        std::min(thread_count(), divide_up(out_.rows * out_.columns * depth_, kThreadWork));
    SharedWork work(row_blocks * divide_up(out_.columns, kBlockColumns), workers);
    parallel_for(workers, 1, [&](int64_t worker, int64_t) HWY_ATTR {
      while (const std::optional<int64_t> item = work.take(worker))
        multiply_block(*item % row_blocks * kBlockRows, *item / row_blocks * kBlockColumns);
    });
  }

 private:
  float* inputs_of(int64_t row, int64_t rows, int64_t first) const {
    return inputs_.get() + row * padded_ + rows * first;
  }

  void multiply_block(int64_t row, int64_t column) const {
    const int64_t rows = std::min(kBlockRows, out_.rows - row);
    const int64_t columns = std::min(kBlockColumns, out_.columns - column);
    HWY_ALIGN_MAX float sums[kBlockRows * kBlockColumns];
    HWY_ALIGN_MAX float staging[kDotRows * kDeepestPart];
    std::fill_n(sums, rows * kBlockColumns, 0.0F);
    const bool streams =
        rows <= kDotInputs && columns == kBlockColumns && weight_.values && depth_ == padded_;
    for (int64_t strip = 0; strip < columns; strip += kDotRows) {
      for (int64_t first = 0; first < depth_; first += part_) {
        Dots dots{.sums = sums + strip,
                  .sums_stride = kBlockColumns,
                  .inputs = inputs_of(row, rows, first),
                  .count = rows};
        streams ? stream_rows(dots, column + strip / kDotRows, first)
                : find_rows(dots, column + strip, first, staging);
        add_dots(dots);
      }
    }
    for (int64_t index = 0; index < rows; ++index) {
      float* own = sums + index * kBlockColumns;
      if (streams) {
        transpose(staging, kBlockColumns / kDotRows, own, kDotRows, kBlockColumns / kDotRows, kDotRows);
        own = staging;
      }
      const Values to = out_.row(row + index) + column;
      for (int64_t i = 0; i < columns; i += kLanes) {
        const Vector sum = load(own + i) * splat(alpha_);
        store(accumulate_ ? sum + load(to, i, columns) : sum, to, i, columns);
      }
    }
  }

  // With one tile of inputs, memory is the limit, and it gives most to several streams that lie far apart. So
  // a strip takes one row from each quarter of the block.
  void stream_rows(Dots& dots, int64_t row, int64_t first) const {
    dots.depth = std::min(part_, depth_ - first);
    dots.rows = weight_.values.row(row) + first;
    dots.row_stride = kBlockColumns / kDotRows * weight_.values.row_stride;
    dots.ahead = static_cast<const char*>(dots.rows.data);
  }

  // Points `dots` at one part of the weight's rows from `row` on, and at what to fetch. Past the last row,
  // that one is repeated.
  void find_rows(Dots& dots, int64_t row, int64_t first, float* staging) const {
    const int64_t count = std::min(part_, depth_ - first);
    const auto clamped = [&](int64_t index) { return std::min(row + index, out_.columns - 1); };
    const Matrix& values = weight_.values;
    dots.depth = round_up(count, kLanes);
    dots.rows = {staging};
    dots.row_stride = dots.depth;
    if (!values) {
      dots.rows.is_bf16 = is_bf16_;
      for (int64_t index = 0; index < kDotRows; ++index) {
        const int64_t start = start_of_row(weight_.rows, clamped(index)) + first;
        nf4_dequantize_run(dots.rows + index * count, weight_.quantized, start, start + count);
      }
      dots.ahead = reinterpret_cast<const char*>(staging);
      return;
    }
    // The strip after the next is fetched in the order of memory, a share with each part.
    const int64_t value_bytes = is_bf16_ ? 2 : 4;
    dots.ahead =
        static_cast<const char*>(values.row(clamped(2 * kDotRows)).data) + kDotRows * first * value_bytes;
    dots.ahead_bytes = kDotRows * count * value_bytes;
    if (count == dots.depth && row + kDotRows <= out_.columns && !is_bf16_) {
      dots.rows = values.row(row) + first;
      dots.row_stride = values.row_stride;
      return;
    }
    for (int64_t index = 0; index < kDotRows; ++index)
      widen(staging + index * dots.depth, values.row(clamped(index)) + first, count, dots.depth);
  }

  const Matrix out_;
  const ThinWeight weight_;
  const bool accumulate_;
  const float alpha_;
  const int64_t depth_, part_;
  const bool is_bf16_;    // The weight.
  const int64_t padded_;  // The depth in whole vectors.
  const Scratch inputs_;  // x, by block of rows and then by part
};

void thin_matmul(const Matrix& out, const Matrix& x, const ThinWeight& weight, bool accumulate, float alpha) {
  ThinProduct(out, x, weight, accumulate, alpha).run();
}

}  // namespace

void pack_dot_inputs(float* to, const Matrix& rows) {
  for (int64_t first = 0; first < rows.rows; first += kDotInputs) {
    for (int64_t k = 0; k < rows.columns; k += kLanes) {
      for (int64_t row = first; row < std::min(first + kDotInputs, rows.rows); ++row, to += kLanes)
        store(load(rows.row(row), k, rows.columns), to);
    }
  }
}

// The fetches are spread over all steps, since a burst of them would stall the arithmetic.
void add_dots(const Dots& dots) {
  const int64_t prefetches = divide_up(dots.count, kDotInputs) * dots.depth / kLanes * kPrefetches;
  const int64_t advance = divide_up(dots.ahead_bytes, prefetches);
  dots.rows.is_bf16 ? add_tiles<kDotInputs, true>(dots, 0, dots.ahead, advance)
                    : add_tiles<kDotInputs, false>(dots, 0, dots.ahead, advance);
}

}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void thin_matmul(const Matrix& out, const Matrix& x, const ThinWeight& weight, bool accumulate, float alpha) {
  BRAISE_DISPATCH(thin_matmul, out, x, weight, accumulate, alpha);
}

}  // namespace braise::cpu
#endif
