#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "base/random.h"
#include "engine/batch/rows.h"
#include "job/job.h"

namespace braise {
namespace {

TEST(Schedule, CosineGivesNemosValues) {
  const Schedule plain{ScheduleKind::kCosine, 1e-4, 1e-6, 0, 0, 50};
  EXPECT_DOUBLE_EQ(learning_rate(plain, 0), 1e-4);
  EXPECT_NEAR(learning_rate(plain, 25), 5.05e-5, 1e-15);
  EXPECT_NEAR(learning_rate(plain, 49), 1.0976769e-6, 1e-13);
  EXPECT_DOUBLE_EQ(learning_rate(plain, 60), 1e-6);

  const Schedule warm{ScheduleKind::kCosine, 1e-4, 1e-6, 9, 0, 50};
  EXPECT_DOUBLE_EQ(learning_rate(warm, 0), 1e-5);
  EXPECT_DOUBLE_EQ(learning_rate(warm, 9), 1e-4);

  const Schedule tailed{ScheduleKind::kCosine, 1e-4, 1e-6, 10, 20, 100};
  for (const auto& [step, rate] : {std::pair(0, 0.0), {5, 5e-5}, {10, 1e-4}, {45, 5.05e-5}, {80, 1e-6}}) {
    EXPECT_NEAR(learning_rate(tailed, step), rate, 1e-15) << step;
  }
}

TEST(Schedule, LinearRisesThenFallsToZero) {
  const Schedule linear{ScheduleKind::kLinear, 1e-3, 0, 10, 0, 110};
  for (const auto& [step, rate] :
       {std::pair(0, 0.0), {5, 5e-4}, {10, 1e-3}, {60, 5e-4}, {110, 0.0}, {120, 0.0}}) {
    EXPECT_NEAR(learning_rate(linear, step), rate, 1e-15) << step;
  }
}

TEST(RowOrder, IsAPermutationAtAnySize) {
  for (uint64_t trial = 0; trial < 200; ++trial) {
    const auto count = static_cast<int64_t>(trial < 70 ? trial + 1 : 1 + random_word(1, trial) % 3000);
    std::set<int64_t> seen;
    for (int64_t index = 0; index < count; ++index) seen.insert(permuted(index, count, trial));
    ASSERT_EQ(std::ssize(seen), count);
    ASSERT_EQ(*seen.begin(), 0);
    ASSERT_EQ(*seen.rbegin(), count - 1);
  }
}

TEST(RowOrder, PutsEachRowFirstEquallyOften) {
  constexpr int kRows = 11;
  std::vector<int> firsts(kRows);
  for (uint64_t key = 0; key < 11000; ++key) ++firsts[permuted(0, kRows, key)];
  for (const int count : firsts) EXPECT_NEAR(count, 1000, 130);
}

// Resuming a stored run depends on these exact values. The first is SplitMix64's published first output.
TEST(RowOrder, RestsOnDrawsThatNeverChange) {
  EXPECT_EQ(random_word(0, 0), 0xe220a8397b1dcdafULL);
  EXPECT_EQ(permuted(0, 1'000'000, random_key(12345, "row order")), 115889);
}

}  // namespace
}  // namespace braise
