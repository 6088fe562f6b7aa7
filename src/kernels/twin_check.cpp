#include "kernels/twin_check.h"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "kernels/device.h"
#include "kernels/twin_cases.h"

namespace braise {
namespace {

using Tensors = std::vector<Tensor>;

// Empty if the two agree.
std::string difference(const Tensor& got, const Tensor& wanted, double noise, double least_scale = 0) {
  if (got.sizes() != wanted.sizes() || got.scalar_type() != wanted.scalar_type())
    return "has another shape or type";
  if (got.numel() == 0) return "";
  const Tensor values = got.to(at::kDouble).flatten();
  const Tensor expected = wanted.to(at::kDouble).flatten();
  const double rounding = noise != TwinCase::kExact && got.scalar_type() == at::kBFloat16 ? 0x1p-7 : 0;
  const Tensor allowed = expected.abs() * rounding + expected.abs().max().clamp_min(least_scale) * noise;
  const Tensor wrong = ((values - expected).abs() <= allowed).logical_not();
  if (!wrong.any().item<bool>()) return "";
  const auto first = wrong.nonzero()[0].item<int64_t>();
  return fmt::format("has {} wrong values; number {} is {} and should be {}", wrong.sum().item<int64_t>(),
                     first, values[first].item<double>(), expected[first].item<double>());
}

bool all_finite(const Tensor& values) {
  return values.to(at::kDouble).isfinite().all().item<bool>();
}

Tensors evaluate(const TwinCase& test, const Kernels& kernels, at::Device device) {
  Tensors inputs;
  for (const Tensor& input : test.inputs)
    inputs.push_back(input.to(device, input.scalar_type(), /*non_blocking=*/false, /*copy=*/true));
  Tensors outputs = test.operation(kernels, inputs);
  for (Tensor& output : outputs) output = output.cpu();
  return outputs;
}

class Checker {
 public:
  Checker(const Kernels& kernels, at::Device device, Draws& draws)
      : kernels_(kernels), device_(device), draws_(draws) {}

  // Empty if there is none.
  std::string find_problem(const TwinCase& test) {
    try {
      return compare(test);
    } catch (const c10::Error& error) {
      return error.what_without_backtrace();
    } catch (const std::exception& error) {
      return error.what();
    }
  }

 private:
  std::string compare(const TwinCase& test) {
    const Tensors wanted = evaluate(test, twins_, at::kCPU);
    const Tensors got = evaluate(test, kernels_, device_);
    for (size_t i = 0; i < wanted.size(); ++i) {
      const std::string problem = difference(got[i], wanted[i], test.noise, test.least_scale);
      if (!problem.empty()) return fmt::format("result {} {}", i, problem);
    }
    if (!test.strict) return "";
    if (device_.is_cpu() || test.kernel != "attention_backward") {
      const Tensors again = evaluate(test, kernels_, device_);
      for (size_t i = 0; i < got.size(); ++i) {
        if (!difference(again[i], got[i], TwinCase::kExact).empty())
          return fmt::format("result {} changes between runs", i);
      }
    }
    for (size_t input = 0; input < test.inputs.size(); ++input) {
      for (const double poison :
           {std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::infinity()}) {
        if (loses(test, input, poison)) return fmt::format("{} in input {} vanishes", poison, input);
      }
    }
    return "";
  }

  bool loses(TwinCase test, size_t input, double poison) {
    Tensor& poisoned = test.inputs[input];
    if (!poisoned.is_floating_point() || poisoned.element_size() == 1) return false;
    poisoned = poisoned.clone();
    poisoned.view(-1)[draws_.below(poisoned.numel())].fill_(poison);
    const Tensors wanted = evaluate(test, twins_, at::kCPU);
    const Tensors got = evaluate(test, kernels_, device_);
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (all_finite(got[i]) && !all_finite(wanted[i])) return true;
    }
    return false;
  }

  const Kernels twins_;
  const Kernels& kernels_;
  at::Device device_;
  Draws& draws_;
};

std::string describe(const TwinCase& test, at::ScalarType type) {
  std::string text = fmt::format("{} inputs", c10::toString(type));
  for (const Tensor& input : test.inputs) text += fmt::format(" [{}]", fmt::join(input.sizes(), ", "));
  return test.variant.empty() ? text : fmt::format("{}; {}", text, test.variant);
}

}  // namespace

std::vector<TwinMismatch> check_against_twins(const Kernels& kernels, at::Device device, at::ScalarType type,
                                              CheckDepth depth, uint64_t seed, OptionalKernels wanted) {
  wanted.fp8 = wanted.fp8 && describe_device(device).supports_fp8;
  Draws draws(seed);
  Checker checker(kernels, device, draws);
  std::vector<TwinMismatch> mismatches;
  for_each_twin_case(device, type, depth, wanted.whole_rows_head_size, draws, [&](const TwinCase& test) {
    if (test.kernel.starts_with("grouped_") && !wanted.grouped) return;
    if (test.kernel.starts_with("fp8_") && !wanted.fp8) return;
    if (std::ranges::count(mismatches, test.kernel, &TwinMismatch::kernel) > 0) return;
    if (const std::string problem = checker.find_problem(test); !problem.empty())
      mismatches.push_back({test.kernel, fmt::format("{} ({})", problem, describe(test, type))});
  });
  return mismatches;
}

}  // namespace braise
