// Matrix products. A task owns a block of the result. It packs a block of `b` that stays in its core's L2
// cache, and sweeps strips of `a`, which stay in L1, across it. Threads share nothing, and never wait for
// each other.
#include <hwy/cache_control.h>

#include <algorithm>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

// A packed block of `b` takes five eighths of a 512 KiB L2 cache. Each step of depth revisits the result,
// which is slow when that is wide, so blocks are deep.
constexpr int64_t kMaxDepth = 576;
constexpr int64_t kBlockValues = 80 << 10;
// Bounds the fp32 sums of a task whose result is bf16.
constexpr int64_t kMaxTaskRows = 2048;
// A transposed `a` is packed this many rows at a time, so that whole cache lines of it are used.
constexpr int64_t kGroupRows = 16 * kTileRows;
// Up to this many rows, packing `b` would cost more than multiplying by it.
constexpr int64_t kFewRows = 4;
// Multiply-adds below which a second thread does not pay.
constexpr int64_t kTaskWork = 1 << 18;

template <int kRows>
HWY_NOINLINE void multiply_strip(const Product& product, int64_t first_row) {
  const int64_t a_row_stride = product.a_row_stride;
  const int64_t a_depth_stride = product.a_depth_stride;
  const int64_t b_depth_stride = product.b_depth_stride;
  const int64_t c_stride = product.c_stride;
  for (int64_t column = 0; column < product.columns; column += kTileColumns) {
    const float* a = product.a + first_row * a_row_stride;
    const float* b = product.b + column / kTileColumns * product.b_panel_stride;
    float* const c = product.c + first_row * c_stride + column;
    Vector sums[kRows][kTileVectors];
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      hwy::Prefetch(c + row * c_stride + kTileColumns - 1);
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) sums[row][v] = splat(0);
    }
#pragma GCC unroll 4
    for (int64_t left = product.depth; left > 0; --left, a += a_depth_stride, b += b_depth_stride) {
      hwy::Prefetch(b + 8 * kTileColumns);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Vector factor = splat(a[row * a_row_stride]);
#pragma GCC unroll 8
        for (int v = 0; v < kTileVectors; ++v)
          sums[row][v] = hn::MulAdd(factor, load(b + v * kLanes), sums[row][v]);
      }
    }
    // The last tile of a row may be cut short, and then goes through `edge`.
    float edge[kRows * kTileColumns];
    const int64_t width = product.columns - column;
    const bool whole = width >= kTileColumns;
    const bool adds = whole && product.accumulate;
    const Vector alpha = splat(product.alpha);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      float* const to = whole ? c + row * c_stride : edge + row * kTileColumns;
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) {
        store(adds ? sums[row][v] * alpha + load(to + v * kLanes) : sums[row][v] * alpha, to + v * kLanes);
      }
    }
    if (whole) continue;
    for (int row = 0; row < kRows; ++row) {
      float* const to = c + row * c_stride;
      for (int64_t i = 0; i < width; ++i)
        to[i] = edge[row * kTileColumns + i] + (product.accumulate ? to[i] : 0);
    }
  }
}

// Panels lie this far apart. The slack takes what a vector store writes past a panel's last row.
int64_t panel_stride(int64_t depth, int64_t width) {
  return round_up(round_up(depth, 4) * width + kLanes, kLineFloats);
}

// Copies a row-major matrix to fp32 panels [rows, width], with zeros past its last column.
template <int64_t kWidth>
void pack_panels(float* panels, const Matrix& from) {
  constexpr int64_t kAhead = 8;
  const int64_t stride = panel_stride(from.rows, kWidth);
  const int64_t columns = from.columns;
  for (int64_t k = 0; k < from.rows; ++k) {
    const Values row = from.row(k);
    const Values later = from.row(std::min(k + kAhead, from.rows - 1));
    for (int64_t i = 0; i < columns; i += kLineFloats)
      hwy::Prefetch(static_cast<const char*>((later + i).data));
    float* to = panels + k * kWidth;
    int64_t first = 0;
    for (; first + round_up(kWidth, kLanes) <= columns; first += kWidth, to += stride) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes) store(load(row + (first + i)), to + i);
    }
    for (; first < columns; first += kWidth, to += stride) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes) {
        store(first + i < columns ? load(row, first + i, columns) : splat(0), to + i);
      }
    }
  }
}

// `staging` has room for kTileColumns rows of kMaxDepth.
void pack_b(float* panels, const Matrix& b, float* staging) {
  if (b.column_stride == 1) return pack_panels<kTileColumns>(panels, b);
  const Matrix source = b.transposed();
  const int64_t padded = round_up(b.rows, kLanes);
  for (int64_t first = 0; first < b.columns; first += kTileColumns) {
    for (int64_t i = 0; i < kTileColumns; ++i) {
      const bool inside = first + i < b.columns;
      // Weights come from memory, in rows too short for the hardware's prefetcher.
      const Values later = source.row(std::min(first + i + 4, b.columns - 1));
      for (int64_t k = 0; k < b.rows; k += kLineFloats)
        hwy::Prefetch(static_cast<const char*>((later + k).data));
      widen(staging + i * padded, source.row(inside ? first + i : first), inside ? b.rows : 0, padded);
    }
    transpose(panels + first / kTileColumns * panel_stride(b.rows, kTileColumns), kTileColumns, staging,
              padded, kTileColumns, b.rows);
  }
}

// Does `whole`, whose `b` is packed, strip by strip. A row-major fp32 `a` is read where it lies.
void sweep(const Product& whole, const Matrix& a, float* staging) {
  const int64_t depth = a.columns;
  Product strip = whole;
  for (int64_t first = 0; first < a.rows; first += kTileRows) {
    strip.rows = std::min(kTileRows, a.rows - first);
    strip.c = whole.c + first * whole.c_stride;
    if (a.column_stride != 1) {
      if (first % kGroupRows == 0) {
        pack_panels<kTileRows>(staging,
                               a.block(first, std::min(kGroupRows, a.rows - first), 0, depth).transposed());
      }
      strip.a = staging + first % kGroupRows / kTileRows * panel_stride(depth, kTileRows);
      strip.a_row_stride = 1;
      strip.a_depth_stride = kTileRows;
    } else if (a.values.is_bf16) {
      strip.a = staging;
      strip.a_row_stride = round_up(depth, kLanes);
      for (int64_t i = 0; i < strip.rows; ++i) {
        widen(staging + i * strip.a_row_stride, a.row(first + i), depth, strip.a_row_stride);
      }
    } else {
      strip.a = a.row(first).floats();
      strip.a_row_stride = a.row_stride;
    }
    multiply(strip);
  }
}

void multiply_block(const Matrix& out, const Matrix& a, const Matrix& b, int64_t depth, bool accumulate,
                    float alpha) {
  const int64_t width = round_up(out.columns, kTileColumns);
  const int64_t packed_size = width / kTileColumns * panel_stride(depth, kTileColumns);
  const int64_t staging_size = kGroupRows / kTileRows * panel_stride(kMaxDepth, kTileRows);
  static_assert(kGroupRows >= kTileColumns && kMaxDepth % kLanes == 0);
  const bool rounds = out.values.is_bf16;
  const Scratch scratch = allocate_floats(packed_size + staging_size + (rounds ? out.rows * width : 0));
  float* const packed = scratch.get();
  float* const staging = packed + packed_size;
  float* const sums = rounds ? staging + staging_size : out.values.floats();

  for (int64_t first = 0; first < a.columns; first += depth) {
    const int64_t count = std::min(depth, a.columns - first);
    pack_b(packed, b.block(first, count, 0, b.columns), staging);
    sweep({.columns = out.columns,
           .depth = count,
           .c = sums,
           .c_stride = rounds ? width : out.row_stride,
           .a_depth_stride = 1,
           .b = packed,
           .b_depth_stride = kTileColumns,
           .b_panel_stride = panel_stride(count, kTileColumns),
           .accumulate = first > 0 || (accumulate && !rounds),
           .alpha = alpha},
          a.block(0, a.rows, first, count), staging);
  }
  for (int64_t row = 0; rounds && row < out.rows; ++row) {
    const Values to = out.row(row);
    for (int64_t i = 0; i < out.columns; i += kLanes) {
      const Vector sum = load(Values{sums + row * width}, i, out.columns);
      store(accumulate ? sum + load(to, i, out.columns) : sum, to, i, out.columns);
    }
  }
}

// Decoding: each value of `weights` [N, K] is used once or so, straight from memory.
void multiply_few_rows(const Matrix& out, const Matrix& a, const Matrix& weights, bool accumulate,
                       float alpha) {
  constexpr int kAtOnce = 4;
  const int64_t depth = a.columns;
  for (int64_t first = 0; first < weights.rows; first += kAtOnce) {
    for (int64_t row = 0; row < a.rows; ++row) {
      const Values x = a.row(row);
      Values columns[kAtOnce];
      Vector sums[kAtOnce];
#pragma GCC unroll 4
      for (int i = 0; i < kAtOnce; ++i) {
        columns[i] = weights.row(std::min(first + i, weights.rows - 1));
        sums[i] = splat(0);
      }
      for (int64_t k = 0; k < depth; k += kLanes) {
        const Vector factor = load(x, k, depth);
#pragma GCC unroll 4
        for (int i = 0; i < kAtOnce; ++i) sums[i] = hn::MulAdd(factor, load(columns[i], k, depth), sums[i]);
      }
      float totals[kLanes] = {};
      static_assert(kLanes >= kAtOnce);
#pragma GCC unroll 4
      for (int i = 0; i < kAtOnce; ++i) totals[i] = hn::ReduceSum(kFloats, sums[i]) * alpha;
      const int64_t end = std::min<int64_t>(first + kAtOnce, weights.rows);
      const Vector result = load(totals);
      store(accumulate ? result + load(out.row(row), first, end) : result, out.row(row), first, end);
    }
  }
}

struct TaskShape {
  int64_t rows, columns;
};

// The cut of the result that the slowest thread finishes first.
TaskShape choose_tasks(int64_t rows, int64_t columns, int64_t depth, int64_t threads) {
  // Fetching a row of `a`, or packing a column of `b`, costs about as much as this many more of the other.
  constexpr int64_t kOverhead = 12;
  const int64_t widest = std::min<int64_t>(kBlockValues / depth, 1024) / kTileColumns * kTileColumns;
  const int64_t fewest_across = divide_up(columns, widest);
  const int64_t fewest_down = divide_up(rows, kMaxTaskRows);
  TaskShape best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t across = fewest_across; across < fewest_across + threads; ++across) {
    for (int64_t down = fewest_down; down < fewest_down + divide_up(2 * threads, across); ++down) {
      const TaskShape shape{round_up(divide_up(rows, down), kTileRows),
                            round_up(divide_up(columns, across), kTileColumns)};
      const int64_t tasks = divide_up(rows, shape.rows) * divide_up(columns, shape.columns);
      const int64_t cost = divide_up(tasks, threads) * (shape.rows + kOverhead) * (shape.columns + kOverhead);
      if (cost >= least) continue;
      least = cost;
      best = shape;
    }
  }
  return best;
}

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha) {
  if (a.rows <= kFewRows && a.column_stride == 1 && b.row_stride == 1) {
    parallel_for(out.columns, round_up(4 * row_grain(a.columns), 16),
                 [&](int64_t begin, int64_t end) HWY_ATTR {
                   multiply_few_rows(out.block(0, out.rows, begin, end - begin), a,
                                     b.block(0, b.rows, begin, end - begin).transposed(), accumulate, alpha);
                 });
    return;
  }
  const int64_t depth = round_up(divide_up(a.columns, divide_up(a.columns, kMaxDepth)), kLineFloats);
  const int64_t threads = std::min(thread_count(), divide_up(out.rows * out.columns * a.columns, kTaskWork));
  const TaskShape shape = choose_tasks(out.rows, out.columns, depth, threads);
  const int64_t across = divide_up(out.columns, shape.columns);
  parallel_for(across * divide_up(out.rows, shape.rows), 1, [&](int64_t task, int64_t) HWY_ATTR {
    const int64_t row = task / across * shape.rows;
    const int64_t column = task % across * shape.columns;
    const int64_t rows = std::min(shape.rows, out.rows - row);
    const int64_t columns = std::min(shape.columns, out.columns - column);
    multiply_block(out.block(row, rows, column, columns), a.block(row, rows, 0, a.columns),
                   b.block(0, b.rows, column, columns), depth, accumulate, alpha);
  });
}

}  // namespace

void multiply(const Product& product) {
  constexpr void (*kStrips[kTileRows])(const Product&, int64_t) = {multiply_strip<1>, multiply_strip<2>,
                                                                   multiply_strip<3>, multiply_strip<4>,
                                                                   multiply_strip<5>, multiply_strip<6>};
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    kStrips[std::min(kTileRows, product.rows - row) - 1](product, row);
  }
}

void widen(float* to, Values from, int64_t count, int64_t padded) {
  int64_t i = 0;
  if (from.is_bf16) {
    for (; i + kLanes <= count; i += kLanes) store(load(from + i), to + i);
  } else {
    for (; i + kLanes <= count; i += kLanes) store(load(from.floats() + i), to + i);
  }
  for (; i < padded; i += kLanes) store(i < count ? load_part(from + i, count - i) : splat(0), to + i);
}

void transpose(float* to, int64_t to_stride, const float* from, int64_t from_stride, int64_t rows,
               int64_t columns) {
  const hn::FixedTag<float, 4> four;
  for (int64_t column = 0; column < columns; column += 4) {
    for (int64_t row = 0; row < rows; row += 4) {
      const float* in = from + row * from_stride + column;
      const auto row0 = hn::LoadU(four, in);
      const auto row1 = hn::LoadU(four, in + from_stride);
      const auto row2 = hn::LoadU(four, in + 2 * from_stride);
      const auto row3 = hn::LoadU(four, in + 3 * from_stride);
      const auto even_low = hn::InterleaveLower(four, row0, row2);
      const auto odd_low = hn::InterleaveLower(four, row1, row3);
      const auto even_high = hn::InterleaveUpper(four, row0, row2);
      const auto odd_high = hn::InterleaveUpper(four, row1, row3);
      float* out = to + column * to_stride + row;
      hn::StoreU(hn::InterleaveLower(four, even_low, odd_low), four, out);
      hn::StoreU(hn::InterleaveUpper(four, even_low, odd_low), four, out + to_stride);
      hn::StoreU(hn::InterleaveLower(four, even_high, odd_high), four, out + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(four, even_high, odd_high), four, out + 3 * to_stride);
    }
  }
}

}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha) {
  BRAISE_DISPATCH(matmul, out, a, b, accumulate, alpha);
}

}  // namespace braise::cpu
#endif
