// Matrix products. A thread packs a block of `b` that stays in its core's L2 cache, and takes groups of the
// rows of `a` across it. Each value of the result is summed in the same order, whichever thread does it.
#include <hwy/cache_control.h>

#include <algorithm>
#include <optional>

#include "engine/kernels/cpu/shared_work.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>

#include "engine/kernels/cpu/vectors.h"

HWY_BEFORE_NAMESPACE();
namespace braise::cpu::HWY_NAMESPACE {
namespace {

struct Blocking {
  int64_t depth;         // At most this many steps are done in one sweep over the result.
  int64_t block_floats;  // Of a packed block of `b`: about half of the L2 cache.
  int64_t group_rows;
};
// Cores with AVX-512 have 1 MiB or more.
constexpr int64_t kL2HalfMebibytes = kLanes == 16 ? 2 : 1;
// Each sweep revisits the result, so they are deep.
constexpr Blocking kRowMajor{576, kL2HalfMebibytes * 54 << 10, kL2HalfMebibytes * 4 * kTileRows};
// A transposed `a` is packed again for each block, so blocks are wide, and groups use whole cache lines of
// it.
constexpr Blocking kTransposed{256, kL2HalfMebibytes * 72 << 10, kL2HalfMebibytes * 8 * kTileRows};
// A sum over a vocabulary has one large term and many tiny ones, which are rounded away while they share a
// register with it. Released GPT-2's worst gradient is off by 1.5e-4 if that lasts for 576 terms.
constexpr int64_t kLongSum = 1 << 14;
constexpr int64_t kLongSumRun = 192;
// Bounds the fp32 sums of a result that is bf16.
constexpr int64_t kSlabSide = 2048;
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

HWY_INLINE void prefetch(Values row, int64_t count) {
  for (int64_t i = 0; i < count; i += row.is_bf16 ? 2 * kLineFloats : kLineFloats)
    hwy::Prefetch(static_cast<const char*>((row + i).data));
}

// The steps that a sum of `terms` takes.
int64_t steps_for(int64_t terms, bool paired) {
  return paired ? divide_up(terms, 2) : terms;
}

// Copies a row-major matrix to panels [steps, width], with zeros past its last column. A step is a row in
// fp32, or two rows in pairs. Each row may be read up to `readable` columns, so that a panel narrower than a
// vector needs no partial load.
template <int64_t kWidth, bool kPaired>
void pack_panels(float* panels, const Matrix& from, int64_t readable) {
  constexpr int64_t kAhead = 8;
  constexpr int64_t kRows = kPaired ? 2 : 1;
  const int64_t stride = panel_stride(steps_for(from.rows, kPaired), kWidth);
  const int64_t columns = from.columns;
  for (int64_t k = 0; k < from.rows; k += kRows) {
    for (int64_t ahead = kAhead; ahead < kAhead + kRows; ++ahead)
      prefetch(from.row(std::min(k + ahead, from.rows - 1)), columns);
    const Values row = from.row(k);
    const Values next = k + 1 < from.rows ? from.row(k + 1) : Values{};
    const auto step = [&](auto read) HWY_ATTR {
      return kPaired ? pair(read(row), next ? read(next) : splat(0)) : read(row);
    };
    float* to = panels + k / kRows * kWidth;
    int64_t first = 0;
    for (; first + kWidth <= columns && first + round_up(kWidth, kLanes) <= readable;
         first += kWidth, to += stride) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes)
        store(step([&](Values values) HWY_ATTR { return load(values + (first + i)); }), to + i);
    }
    for (; first < columns; first += kWidth, to += stride) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kWidth; i += kLanes) {
        const auto read = [&](Values values) HWY_ATTR { return load(values, first + i, columns); };
        store(first + i < columns ? step(read) : splat(0), to + i);
      }
    }
  }
}

template <int64_t kWidth>
void pack_panels(float* panels, const Matrix& from, int64_t readable, bool paired) {
  paired ? pack_panels<kWidth, true>(panels, from, readable)
         : pack_panels<kWidth, false>(panels, from, readable);
}

// `staging` has room for kTileColumns columns of `b`.
void pack_b(float* panels, const Matrix& b, bool paired, float* staging) {
  if (b.column_stride == 1) return pack_panels<kTileColumns>(panels, b, b.columns, paired);
  const Matrix source = b.transposed();
  const int64_t steps = steps_for(b.rows, paired);
  const int64_t padded = round_up(steps, kLanes);
  for (int64_t first = 0; first < b.columns; first += kTileColumns) {
    for (int64_t i = 0; i < kTileColumns; ++i) {
      const bool inside = first + i < b.columns;
      // Weights come from memory, in rows too short for the hardware's prefetcher.
      prefetch(source.row(std::min(first + i + 4, b.columns - 1)), b.rows);
      (paired ? copy_pairs : widen)(staging + i * padded, source.row(inside ? first + i : first),
                                    inside ? b.rows : 0, padded);
    }
    transpose(panels + first / kTileColumns * panel_stride(steps, kTileColumns), kTileColumns, staging,
              padded, kTileColumns, steps);
  }
}

// out = alpha * a b, added to `out` if `accumulate`.
struct Operands {
  Matrix out, a, b;
  bool accumulate;
  float alpha;
  bool paired;
};

// Where the last sweep of a bf16 result puts it, so that each sum is rounded once, while it is in the cache.
struct Rounding {
  Matrix out;
  bool accumulate = false;
};

void round_block(const Matrix& out, const Matrix& sums, bool accumulate) {
  for (int64_t row = 0; row < out.rows; ++row) {
    const Values to = out.row(row);
    for (int64_t i = 0; i < out.columns; i += kLanes) {
      const Vector sum = load(sums.row(row), i, out.columns);
      store(accumulate ? sum + load(to, i, out.columns) : sum, to, i, out.columns);
    }
  }
}

// A product with fp32 sums and no more than the blocking's depth. Its items of work are the groups of rows
// against the first block of `b`, then against the second, and so on. With a `rounding`, the operands need
// have no `out`.
class Sweep {
 public:
  // A sum leaves its register after every `run` steps.
  Sweep(const Operands& operands, const Rounding& rounding, const Blocking& blocking, int64_t run)
      : whole_(operands),
        rounding_(rounding),
        steps_(steps_for(operands.a.columns, operands.paired)),
        run_(run),
        group_rows_(blocking.group_rows),
        groups_(divide_up(operands.a.rows, group_rows_)),
        block_columns_(even_part(operands.b.columns, std::min(blocking.block_floats / steps_, kWidestBlock),
                                 kTileColumns)),
        workers_(
            std::min(thread_count(), divide_up(operands.a.rows * operands.b.columns * steps_, kTaskWork))),
        work_(groups_ * divide_up(operands.b.columns, block_columns_), workers_) {}

  void run() {
    parallel_for(workers_, 1, [&](int64_t worker, int64_t) HWY_ATTR { work(worker); });
  }

 private:
  static constexpr int64_t kWidestBlock = 1024;

  void work(int64_t worker) {
    const int64_t packed_size = block_columns_ / kTileColumns * panel_stride(steps_, kTileColumns);
    const int64_t sums_stride = block_columns_ | kLineFloats;
    const int64_t sums_size = whole_.out ? 0 : group_rows_ * sums_stride;
    const Scratch packed = allocate_floats(packed_size + sums_size +
                                           std::max(group_rows_, kTileColumns) * (steps_ + 2 * kLineFloats));
    float* const own_sums = packed.get() + packed_size;
    float* const staging = own_sums + sums_size;
    int64_t packed_column = -1;
    while (const std::optional<int64_t> item = work_.take(worker)) {
      const int64_t row = *item % groups_ * group_rows_;
      const int64_t rows = std::min(group_rows_, whole_.a.rows - row);
      const int64_t column = *item / groups_ * block_columns_;
      const int64_t columns = std::min(block_columns_, whole_.b.columns - column);
      if (column != packed_column)
        pack_b(packed.get(), whole_.b.block(0, whole_.b.rows, column, columns), whole_.paired, staging);
      packed_column = column;
      const Matrix sums = whole_.out ? whole_.out.block(row, rows, column, columns)
                                     : Matrix{{own_sums}, rows, columns, sums_stride};
      multiply_group(sums, row, packed.get(), staging);
      if (rounding_.out)
        round_block(rounding_.out.block(row, rows, column, columns), sums, rounding_.accumulate);
    }
  }

  // Whether the rows of `a` are whole steps as they lie.
  bool is_readable_in_place(const Matrix& a) const {
    if (a.column_stride != 1) return false;
    if (!whole_.paired) return !a.values.is_bf16;
    return (a.columns | a.row_stride) % 2 == 0 &&
           reinterpret_cast<uintptr_t>(a.values.data) % sizeof(float) == 0;
  }

  void multiply_group(const Matrix& sums, int64_t row, const float* packed, float* staging) const {
    const Matrix a = whole_.a.block(row, sums.rows, 0, whole_.a.columns);
    const bool transposed = a.column_stride != 1;
    const bool in_place = is_readable_in_place(a);
    const int64_t row_stride = transposed ? 1
                               : in_place ? steps_for(a.row_stride, whole_.paired)
                                          : round_up(steps_, kLineFloats);
    if (transposed) {
      pack_panels<kTileRows>(staging, a.transposed(), whole_.a.rows - row, whole_.paired);
    } else if (!in_place) {
      for (int64_t i = 0; i < a.rows; ++i)
        (whole_.paired ? copy_pairs : widen)(staging + i * row_stride, a.row(i), a.columns, row_stride);
    }
    const int64_t depth_stride = transposed ? kTileRows : 1;
    const int64_t next_group =
        in_place && row + 2 * group_rows_ <= whole_.a.rows ? group_rows_ * row_stride : 0;
    for (int64_t first = 0; first < steps_; first += run_) {
      const float* const values = (in_place ? a.values.floats() : staging) + first * depth_stride;
      multiply({.rows = a.rows,
                .columns = sums.columns,
                .depth = std::min(run_, steps_ - first),
                .c = sums.values.floats(),
                .c_stride = sums.row_stride,
                .a = values,
                .a_row_stride = row_stride,
                .a_depth_stride = depth_stride,
                .a_strip_stride = transposed ? panel_stride(steps_, kTileRows) : kTileRows * row_stride,
                .b = packed + first * kTileColumns,
                .b_depth_stride = kTileColumns,
                .b_panel_stride = panel_stride(steps_, kTileColumns),
                .accumulate = whole_.accumulate || first > 0,
                .alpha = whole_.alpha,
                .paired = whole_.paired,
                .next_a = values + next_group});
    }
  }

  const Operands whole_;
  const Rounding rounding_;
  const int64_t steps_, run_, group_rows_, groups_, block_columns_, workers_;
  SharedWork work_;
};

const Blocking& blocking_for(const Matrix& a) {
  return a.column_stride == 1 ? kRowMajor : kTransposed;
}

// The terms of each sum that one sweep adds.
int64_t sweep_depth(const Operands& operands) {
  return even_part(operands.a.columns, blocking_for(operands.a).depth * (operands.paired ? 2 : 1),
                   kLineFloats);
}

void multiply_in_sweeps(const Operands& operands, const Rounding& rounding) {
  const auto& [out, a, b, accumulate, alpha, paired] = operands;
  const int64_t depth = sweep_depth(operands);
  for (int64_t first = 0; first < a.columns; first += depth) {
    const int64_t count = std::min(depth, a.columns - first);
    Sweep({out, a.block(0, a.rows, first, count), b.block(first, count, 0, b.columns),
           accumulate || first > 0, alpha, paired},
          first + count == a.columns ? rounding : Rounding{}, blocking_for(a),
          a.columns >= kLongSum ? kLongSumRun : count)
        .run();
  }
}

// Sums that take several sweeps wait in fp32, a slab of the result at a time.
void multiply_to_bf16(const Operands& operands) {
  const auto& [out, a, b, accumulate, alpha, paired] = operands;
  if (sweep_depth(operands) >= a.columns)
    return multiply_in_sweeps({{}, a, b, /*accumulate=*/false, alpha, paired}, {out, accumulate});
  for (int64_t row = 0; row < out.rows; row += kSlabSide) {
    for (int64_t column = 0; column < out.columns; column += kSlabSide) {
      const int64_t rows = std::min(kSlabSide, out.rows - row);
      const int64_t columns = std::min(kSlabSide, out.columns - column);
      const int64_t stride = round_up(columns, kLineFloats) | kLineFloats;
      const Scratch sums = allocate_floats(rows * stride);
      multiply_in_sweeps({{{sums.get()}, rows, columns, stride},
                          a.block(row, rows, 0, a.columns),
                          b.block(0, b.rows, column, columns),
                          /*accumulate=*/false,
                          alpha,
                          paired},
                         {out.block(row, rows, column, columns), accumulate});
    }
  }
}

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha, bool pairs) {
  const Operands operands{out, a, b, accumulate, alpha, pairs && a.values.is_bf16 && b.values.is_bf16};
  out.values.is_bf16 ? multiply_to_bf16(operands) : multiply_in_sweeps(operands, {});
}

}  // namespace

}  // namespace braise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace braise::cpu {

void matmul(const Matrix& out, const Matrix& a, const Matrix& b, bool accumulate, float alpha, bool pairs) {
  BRAISE_DISPATCH(matmul, out, a, b, accumulate, alpha, pairs);
}

}  // namespace braise::cpu
#endif
