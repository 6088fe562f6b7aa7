// Matrix products. A thread packs a block of `b` that stays in its core's L2 cache, and takes groups of the
// rows of `a` across it. Each value of the result is summed in the same order, whichever thread does it.
#include <hwy/cache_control.h>

#include <algorithm>
#include <optional>

#include "kernels/cpu/shared_work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

struct Blocking {
  int64_t depth;         // At most this much is done in one sweep over the result.
  int64_t block_values;  // Of a packed block of `b`: about half of a 512 KiB L2 cache.
  int64_t group_rows;
};
// Each sweep revisits the result, so they are deep.
constexpr Blocking kRowMajor{576, 54 << 10, 4 * kTileRows};
// A transposed `a` is packed again for each block, so blocks are wide, and groups use whole cache lines of
// it.
constexpr Blocking kTransposed{256, 72 << 10, 8 * kTileRows};
// A sum over a vocabulary has one large term and a long tail of tiny ones, which it swallows while they share
// a register. Released GPT-2's worst gradient is off by 1.5e-4 if that lasts for 576 terms.
constexpr int64_t kLongSum = 1 << 14;
constexpr int64_t kLongSumRun = 192;
// Bounds the fp32 sums of a result that is bf16.
constexpr int64_t kSlabSide = 2048;
// Up to this many rows, packing `b` would cost more than multiplying by it.
constexpr int64_t kFewRows = 4;
// Multiply-adds below which a second thread does not pay.
constexpr int64_t kTaskWork = 1 << 18;

// The size of the fewest equal parts of `total` that are multiples of `unit`, and no larger than `most`.
int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  return round_up(divide_up(total, divide_up(total, most / unit * unit)), unit);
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

// `staging` has room for kTileColumns columns of `b`.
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

// out = alpha * a b, added to `out` if `accumulate`.
struct Operands {
  Matrix out, a, b;
  bool accumulate;
  float alpha;
};

// A product with an fp32 result and no more than the blocking's depth. Its items of work are the groups of
// rows against the first block of `b`, then against the second, and so on.
class Sweep {
 public:
  // A sum leaves its register after every `run` terms.
  Sweep(const Operands& operands, const Blocking& blocking, int64_t run)
      : whole_(operands),
        depth_(operands.a.columns),
        run_(run),
        group_rows_(blocking.group_rows),
        groups_(divide_up(operands.out.rows, group_rows_)),
        block_columns_(even_part(operands.out.columns, std::min(blocking.block_values / depth_, kWidestBlock),
                                 kTileColumns)),
        workers_(std::min(thread_count(),
                          divide_up(operands.out.rows * operands.out.columns * depth_, kTaskWork))),
        work_(groups_ * divide_up(operands.out.columns, block_columns_), workers_) {}

  void run() {
    parallel_for(workers_, 1, [&](int64_t worker, int64_t) HWY_ATTR { work(worker); });
  }

 private:
  static constexpr int64_t kWidestBlock = 1024;

  void work(int64_t worker) {
    const int64_t packed_size = block_columns_ / kTileColumns * panel_stride(depth_, kTileColumns);
    const Scratch packed =
        allocate_floats(packed_size + std::max(group_rows_, kTileColumns) * (depth_ + 2 * kLineFloats));
    float* const staging = packed.get() + packed_size;
    int64_t packed_column = -1;
    while (const std::optional<int64_t> item = work_.take(worker)) {
      const int64_t column = *item / groups_ * block_columns_;
      const int64_t columns = std::min(block_columns_, whole_.out.columns - column);
      if (column != packed_column) pack_b(packed.get(), whole_.b.block(0, depth_, column, columns), staging);
      packed_column = column;
      multiply_group(*item % groups_ * group_rows_, column, columns, packed.get(), staging);
    }
  }

  // A row-major fp32 `a` is read where it lies.
  void multiply_group(int64_t row, int64_t column, int64_t columns, const float* packed,
                      float* staging) const {
    const Matrix a = whole_.a.block(row, std::min(group_rows_, whole_.a.rows - row), 0, depth_);
    const bool transposed = a.column_stride != 1;
    const bool in_place = !transposed && !a.values.is_bf16;
    const int64_t row_stride = transposed ? 1 : in_place ? a.row_stride : round_up(depth_, kLineFloats);
    if (transposed) {
      pack_panels<kTileRows>(staging, a.transposed());
    } else if (!in_place) {
      for (int64_t i = 0; i < a.rows; ++i) widen(staging + i * row_stride, a.row(i), depth_, row_stride);
    }
    const int64_t depth_stride = transposed ? kTileRows : 1;
    const int64_t next_group =
        in_place && row + 2 * group_rows_ <= whole_.a.rows ? group_rows_ * row_stride : 0;
    for (int64_t first = 0; first < depth_; first += run_) {
      const float* const values = (in_place ? a.values.floats() : staging) + first * depth_stride;
      multiply({.rows = a.rows,
                .columns = columns,
                .depth = std::min(run_, depth_ - first),
                .c = whole_.out.row(row).floats() + column,
                .c_stride = whole_.out.row_stride,
                .a = values,
                .a_row_stride = row_stride,
                .a_depth_stride = depth_stride,
                .a_strip_stride = transposed ? panel_stride(depth_, kTileRows) : kTileRows * row_stride,
                .b = packed + first * kTileColumns,
                .b_depth_stride = kTileColumns,
                .b_panel_stride = panel_stride(depth_, kTileColumns),
                .accumulate = whole_.accumulate || first > 0,
                .alpha = whole_.alpha,
                .next_a = values + next_group});
    }
  }

  const Operands whole_;
  const int64_t depth_, run_, group_rows_, groups_, block_columns_, workers_;
  SharedWork work_;
};

void multiply_to_fp32(const Operands& operands) {
  const auto& [out, a, b, accumulate, alpha] = operands;
  const Blocking& blocking = a.column_stride == 1 ? kRowMajor : kTransposed;
  const int64_t depth = even_part(a.columns, blocking.depth, kLineFloats);
  for (int64_t first = 0; first < a.columns; first += depth) {
    const int64_t count = std::min(depth, a.columns - first);
    Sweep({out, a.block(0, a.rows, first, count), b.block(first, count, 0, b.columns),
           accumulate || first > 0, alpha},
          blocking, a.columns >= kLongSum ? kLongSumRun : count)
        .run();
  }
}

// Rounds once, from sums in fp32.
void multiply_to_bf16(const Operands& operands) {
  const Matrix& out = operands.out;
  const int64_t stride = round_up(out.columns, kLineFloats) | kLineFloats;
  const Scratch scratch = allocate_floats(out.rows * stride);
  const Matrix sums{{scratch.get()}, out.rows, out.columns, stride};
  multiply_to_fp32({sums, operands.a, operands.b, /*accumulate=*/false, operands.alpha});
  parallel_for(out.rows, row_grain(out.columns), [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row) {
      const Values to = out.row(row);
      for (int64_t i = 0; i < out.columns; i += kLanes) {
        const Vector sum = load(sums.row(row), i, out.columns);
        store(operands.accumulate ? sum + load(to, i, out.columns) : sum, to, i, out.columns);
      }
    }
  });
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

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha) {
  if (a.rows <= kFewRows && a.column_stride == 1 && b.row_stride == 1) {
    parallel_for(out.columns, round_up(4 * row_grain(a.columns), 16),
                 [&](int64_t begin, int64_t end) HWY_ATTR {
                   multiply_few_rows(out.block(0, out.rows, begin, end - begin), a,
                                     b.block(0, b.rows, begin, end - begin).transposed(), accumulate, alpha);
                 });
    return;
  }
  if (!out.values.is_bf16) return multiply_to_fp32({out, a, b, accumulate, alpha});
  for (int64_t row = 0; row < out.rows; row += kSlabSide) {
    for (int64_t column = 0; column < out.columns; column += kSlabSide) {
      const int64_t rows = std::min(kSlabSide, out.rows - row);
      const int64_t columns = std::min(kSlabSide, out.columns - column);
      multiply_to_bf16({out.block(row, rows, column, columns), a.block(row, rows, 0, a.columns),
                        b.block(0, b.rows, column, columns), accumulate, alpha});
    }
  }
}

}  // namespace

}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha) {
  BRAISE_DISPATCH(matmul, out, a, b, accumulate, alpha);
}

}  // namespace braise::cpu
#endif
