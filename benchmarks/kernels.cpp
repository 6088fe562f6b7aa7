// Times CPU kernels against their twins, on the shapes of cpu.py. The twin of the product is LibTorch's
// addmm.
#include "kernels/kernels.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <functional>

#include "kernels/device.h"

namespace braise {
namespace {

constexpr int64_t kTokens = 1024;
constexpr int64_t kHidden = 576;
constexpr int kTries = 15;

// `flops` is 0 for operations that memory bounds.
void compare(const std::string& name, double flops, const std::function<void(const Kernels&)>& work) {
  const auto seconds = [&](const Kernels& kernels) {
    const auto began = std::chrono::steady_clock::now();
    work(kernels);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  };
  const std::unique_ptr<Kernels> fused = make_fused_kernels(at::kCPU, /*deterministic=*/false);
  std::vector<double> times;
  std::vector<double> ratios;
  for (int i = 0; i < kTries; ++i) {
    times.push_back(seconds(*fused));
    ratios.push_back(seconds(Kernels()) / times.back());
  }
  std::ranges::sort(times);
  std::ranges::sort(ratios);
  const double time = times[kTries / 2];
  fmt::print("{:<40}{:>9.2f}{:>9}{:>10.2f}\n", name, time * 1e3,
             flops > 0 ? fmt::format("{:.0f}", flops / time / 1e9) : "", ratios[kTries / 2]);
}

void linear_layer(int64_t outputs, int64_t inputs) {
  const Tensor x = at::randn({kTokens, inputs});
  const Tensor weight = at::randn({outputs, inputs});
  const Tensor y = at::randn({kTokens, outputs});
  const auto product = [&](const char* role, const Tensor& like, const Tensor& a, const Tensor& b,
                           bool accumulate) {
    const Tensor out = at::zeros_like(like);
    compare(fmt::format("linear {} to {}, {}", inputs, outputs, role), 2.0 * kTokens * outputs * inputs,
            [&](const Kernels& kernels) { kernels.matmul_(out, a, b, accumulate, 1); });
  };
  product("forward", y, x, weight.t(), false);
  product("input gradient", x, y, weight, false);
  product("weight gradient", weight, y.t(), x, true);
}

void attention() {
  const Documents documents({0, 512, 1024}, {0, 512, 1024}, at::kCPU);
  const std::vector<Tensor> heads = at::randn({kTokens, 15, 64}).split_with_sizes({9, 3, 3}, 1);
  const Tensor gradient = at::randn({kTokens, 9, 64});
  const Attended attended = Kernels().attention(heads[0], heads[1], heads[2], documents, 0);
  const double flops = 2.0 * kTokens * 512 * kHidden;
  compare("attention", flops,
          [&](const Kernels& kernels) { kernels.attention(heads[0], heads[1], heads[2], documents, 0); });
  // Five products, of which one repeats the forward pass's.
  compare("attention backward", 2.5 * flops, [&](const Kernels& kernels) {
    kernels.attention_backward(gradient, heads[0], heads[1], heads[2], attended, documents, 0);
  });
}

void others() {
  const Tensor x = at::randn({kTokens, kHidden});
  const Tensor branch = at::randn_like(x);
  compare("residual and RMSNorm", 0,
          [&](const Kernels& kernels) { kernels.rms_norm_(x, branch, x[0], 1e-5); });
  const Tensor gate_up = at::randn({kTokens, 3072});
  compare("SwiGLU", 0, [&](const Kernels& kernels) { kernels.swiglu(gate_up); });
  const Tensor logits = at::randn({128, 49152});
  const Tensor targets = at::arange(128, at::kInt);
  compare("cross-entropy, 128 tokens", 0,
          [&](const Kernels& kernels) { kernels.cross_entropy_(logits, targets, 1); });
  const Tensor head = at::randn({49152, kHidden});
  compare("output layer, 1 token", 0, [&](const Kernels& kernels) {
    kernels.matmul_(logits.narrow(0, 0, 1), x.narrow(0, 0, 1), head.t(), false, 1);
  });
}

}  // namespace
}  // namespace braise

int main() {
  braise::initialize_device(at::kCPU, /*deterministic=*/false);
  fmt::print("{}, {} threads, fp32, medians of {} tries\n{:<40}{:>9}{:>9}{:>10}\n",
             braise::describe_device(at::kCPU).name, at::get_num_threads(), braise::kTries, "", "ms",
             "GFLOP/s", "speed-up");
  for (const auto& [outputs, inputs] :
       {std::pair{960, 576}, {576, 576}, {3072, 576}, {576, 1536}, {32, 576}, {576, 32}}) {
    braise::linear_layer(outputs, inputs);
  }
  braise::attention();
  braise::others();
}
