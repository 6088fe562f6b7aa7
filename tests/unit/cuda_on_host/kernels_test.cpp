// The CUDA kernels against their twins, on the host: see docs/development.md.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>

#include "engine/kernels/checks/race_cases.h"
#include "engine/kernels/checks/twin_cases.h"
#include "engine/kernels/cuda/cuda_kernels.h"
#include "simulator.h"

// LibTorch keeps memory to the end. A fake stack for each of a thousand fibers would take gigabytes.
extern "C" const char* __asan_default_options() {  // NOLINT(bugprone-reserved-identifier)
  return "detect_leaks=0:detect_stack_use_after_return=0:quarantine_size_mb=16:malloc_context_size=0";
}

namespace braise {
namespace {

using simulator::Order;

constexpr FastPaths kAllPaths{.fused_lora = true, .fused_experts = true, .fused_fp8 = true};

// Gives a tensor exactly its bytes, so that the sanitizer sees the first one past them. They start as NaN, in
// every floating-point type, so that a value which no thread wrote shows in the results.
class PoisonedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = nullptr;
    if (::posix_memalign(&memory, 256, bytes) != 0) throw std::bad_alloc();
    std::memset(memory, 0xff, bytes);
    return {memory, memory, &std::free, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &std::free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

int64_t launches(std::string_view part_of_name = "") {
  int64_t total = 0;
  for (const auto& [name, count] : simulator::launch_counts())
    total += name.find(part_of_name) != std::string::npos ? count : 0;
  return total;
}

// The functions that the source files define as __global__.
std::vector<std::string> kernels_in_sources() {
  const std::regex definition(R"(__global__\s+void\s+(?:__launch_bounds__\([^{]*?\)\s+)?(\w+)\()");
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(BRAISE_CUDA_FOLDER)) {
    std::ifstream file(entry.path());
    const std::string text(std::istreambuf_iterator<char>(file), {});
    for (size_t at = text.find("__global__"); at != std::string::npos; at = text.find("__global__", at + 1)) {
      const std::string start = text.substr(at, 200);
      std::smatch match;
      names.push_back(std::regex_search(start, match, definition) ? match.str(1) : start);
    }
  }
  return names;
}

class CudaOnHost : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    static PoisonedAllocator allocator;
    c10::SetCPUAllocator(&allocator, /*priority=*/1);
    at::set_num_threads(1);
  }

  // Against the twin, and then against itself in other orders.
  void expect_right(const TwinCase& test, const Kernels& kernels) {
    SCOPED_TRACE(test.kernel + ": " + test.describe());
    simulator::set_order(Order::kRising);
    const int64_t before = launches();
    const std::vector<Tensor> first = test.evaluate(kernels, at::kCPU);
    ASSERT_EQ(test.compare(first, test.evaluate(Kernels(), at::kCPU)), "");
    if (launches() == before) return;
    for (const Order order : {Order::kFalling, Order::kShuffled}) {
      simulator::set_order(order);
      ASSERT_TRUE(same_bits(first, test.evaluate(kernels, at::kCPU)))
          << "a race: the results change in " << (order == Order::kFalling ? "falling" : "shuffled")
          << " order";
    }
    // That takes two more runs for each input, and small cases show as much as large ones.
    if (test.strict && test.inputs.front().numel() < 5000) {
      EXPECT_EQ(find_problem(test, kernels, at::kCPU, draws), "");
    }
  }

  Draws draws{1};
  const cuda::CudaKernels plain{at::kCPU, /*deterministic=*/false, {}};
  const cuda::CudaKernels fast{at::kCPU, /*deterministic=*/false, kAllPaths};
};

TEST_F(CudaOnHost, EveryKernelMatchesItsTwinInAnyOrder) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    SCOPED_TRACE(c10::toString(type));
    for_each_twin_case(at::kCPU, type, CheckDepth::kThorough, 0, draws, [&](const TwinCase& test) {
      // Attention in training is the libraries', and has no kernel here.
      if (test.kernel.find("attention") == std::string::npos || test.kernel == "paged_attention")
        expect_right(test, fast);
    });
  }
  for (const auto& [name, count] : simulator::launch_counts())
    EXPECT_GT(count, 0) << "no case in src/engine/kernels/cases reaches " << name;
  const std::vector<std::string> names = kernels_in_sources();
  EXPECT_FALSE(names.empty());
  for (const std::string& name : names) {
    EXPECT_GT(launches("::" + name + "<") + launches("::" + name + "]"), 0)
        << "the kernel " << name << " is never launched, or its file is not in CMakeLists.txt";
  }
}

TEST_F(CudaOnHost, NoFastPathRunsUnlessAskedFor) {
  const auto fast_launches = [] {
    return launches("::lora_") + launches("::mix_rows") + launches("_to_fp8");
  };
  const int64_t before = fast_launches();
  for_each_twin_case(at::kCPU, at::kBFloat16, CheckDepth::kQuick, 0, draws,
                     [&](const TwinCase& test) { expect_right(test, plain); });
  EXPECT_EQ(fast_launches(), before);
}

// A race between two runs of the same code would decide nothing.
TEST_F(CudaOnHost, TheCasesOfARaceTakeTheirFastPaths) {
  const auto taking = [&](const char* kernel) {
    return [this, kernel](const TwinCase& test) {
      const int64_t before = launches(kernel);
      expect_right(test, fast);
      EXPECT_TRUE(launches(kernel) > before || test.kernel == "grouped_products") << test.kernel;
      expect_right(test, plain);
    };
  };
  LayerShapes shapes{.tokens = 27,
                     .hidden = 48,
                     .ffn = 80,
                     .query_width = 64,
                     .key_value_width = 16,
                     .lora_rank = 8,
                     .lora_dropout = 0.1};
  for_each_lora_case(shapes, at::kCPU, at::kBFloat16, taking("::lora_"));
  for_each_fp8_case(shapes, at::kCPU, at::kBFloat16, taking("_to_fp8"));
  shapes.experts = 4;
  shapes.choices = 2;
  for_each_experts_case(shapes, at::kCPU, at::kBFloat16, taking("::mix_rows"));
}

// A tensor with no values stands for sizes that only the GPU knows: to wait for them throws.
TEST_F(CudaOnHost, OnlyFusedExpertsWaitForTheSizesOfGroups) {
  const Tensor x = at::randn({40, 16}).to(at::kBFloat16);
  const Tensor weights = at::randn({3, 24, 16}).to(at::kBFloat16);
  const Tensor ends = at::tensor({9, 9, 40}, at::kInt);
  const RowGroups unknown(ends, ends.to(at::kMeta));
  const auto products = [&](const Kernels& kernels, const RowGroups& groups) -> std::vector<Tensor> {
    const Tensor y = at::empty({40, 24}, x.options());
    const Tensor gradient = at::ones(weights.sizes());
    kernels.grouped_matmul_(y, x, weights.mT(), groups, /*accumulate=*/false, 0.5);
    kernels.grouped_outer_(gradient, y, x, groups, 0.5);
    return {y, gradient};
  };
  const TwinCase allowance{.noise = 0x1p-7};
  EXPECT_EQ(allowance.compare(products(plain, unknown), products(Kernels(), RowGroups(ends))), "");
  EXPECT_THROW(products(fast, unknown), c10::Error);
}

}  // namespace
}  // namespace braise
