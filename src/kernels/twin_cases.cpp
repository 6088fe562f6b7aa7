#include "kernels/twin_cases.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace braise {
namespace {

using Tensors = std::vector<Tensor>;
using Visit = std::function<void(const TwinCase&)>;

// fp32 sums of up to some thousand terms in another order, and exp or log that is off by a few last places.
constexpr double kFloatNoise = 1e-5;
// Intermediate values rounded to bf16, such as attention's weights and saved output or a library's partial
// sums.
constexpr double kBf16Noise = 0x1p-7;

// Of attention's queries: makes the weights uneven.
constexpr double kQueryScale = 2;

constexpr int kThoroughRounds = 6;

Tensor only_if(bool wanted, const Tensor& tensor) {
  return wanted ? tensor : Tensor();
}

class CaseMaker {
 public:
  CaseMaker(at::Device device, at::ScalarType type, Draws& draws, const Visit& visit)
      : device_(device),
        type_(type),
        draws_(draws),
        visit_(visit),
        generator_(at::detail::createCPUGenerator(draws.seed())) {}

  void make_all(CheckDepth depth) {
    for (round_ = 0; round_ < (depth == CheckDepth::kQuick ? 1 : kThoroughRounds); ++round_) {
      // Shape does not decide whether a NaN vanishes, so two rounds of that suffice.
      strict_ = depth == CheckDepth::kThorough && round_ < 2;
      matmul();
      experts();
      rms_norm();
      layer_norm();
      head_norm();
      bias();
      rope();
      swiglu();
      gelu();
      attention();
      dropped_attention();
      cross_entropy();
      embedding();
      optimizer();
      random_values();
      nf4();
      fp8();
    }
  }

  // Queries, keys and values lie side by side, as a fused projection leaves them.
  void whole_rows_attention(int64_t head_size) {
    constexpr int32_t kLength = 256;
    constexpr int32_t kTokens = 2 * kLength;
    constexpr int64_t kHeads = 4;
    constexpr int64_t kKeyHeads = 2;
    const Tensors inputs{values({kTokens, kHeads + 2 * kKeyHeads, head_size}),
                         values({kTokens, kHeads, head_size})};
    for (const bool backward : {false, true}) {
      run(
          backward ? "attention_backward" : "attention", inputs, 2 * product_noise(),
          [&](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Documents documents({0, kLength, kTokens}, {0, kLength, kTokens}, in[0].device());
            const Tensors heads = in[0].split_with_sizes({kHeads, kKeyHeads, kKeyHeads}, 1);
            const Attended attended =
                kernels.attention(heads[0], heads[1], heads[2], documents, /*window=*/0);
            if (!backward) return {attended.output};
            const AttentionGradients found = kernels.attention_backward(in[1], heads[0], heads[1], heads[2],
                                                                        attended, documents, /*window=*/0);
            return {found.query, found.key, found.value};
          },
          "documents of one length");
    }
  }

 private:
  // `usual` in the first round. Later, any size up to `largest`, with small ones as likely as large ones.
  int64_t size(int64_t usual, int64_t largest) {
    if (round_ == 0) return usual;
    return 1 + draws_.below(draws_.below(2) == 0 ? largest : std::max<int64_t>(1, largest / 16));
  }

  Tensor floats(at::IntArrayRef shape) { return at::randn(shape, generator_, at::kFloat); }
  Tensor values(at::IntArrayRef shape, double scale = 1) { return floats(shape).mul_(scale).to(type_); }
  Tensor integers(int64_t count, int64_t end) { return at::randint(end, {count}, generator_, at::kInt); }
  double product_noise() const { return type_ == at::kBFloat16 ? kBf16Noise : kFloatNoise; }

  void run(std::string kernel, Tensors inputs, double noise, TwinCase::Operation operation,
           std::string variant = "") {
    // Attention's backward pass subtracts two terms as large as its inputs, one of which comes from the
    // rounded output. That error does not shrink when the difference is small, as it is for a few sharply
    // peaked queries.
    const double least_scale = kernel.ends_with("attention_backward") ? kQueryScale : 0;
    visit_({std::move(kernel), std::move(inputs), std::move(operation), noise, least_scale, strict_,
            std::move(variant)});
  }

  void matmul() {
    for (int layout = 0; layout < 4; ++layout) {
      const bool turn_a = layout / 2 == 1;
      const bool turn_b = layout % 2 == 1;
      const int64_t m = round_ == 2 ? 1 : size(40, 300);
      const int64_t n = size(56, 600);
      const int64_t k = size(72, 900);
      const int64_t margin = size(8, 16);
      const bool accumulate = (layout + round_) % 2 == 0;
      const auto operand = [&](int64_t rows, int64_t columns, bool turned) {
        return values({turned ? columns : rows, (turned ? rows : columns) + margin});
      };
      const Tensor out = floats({m, n + margin}).to(turn_a ? at::kFloat : type_);
      run(
          "matmul", {out, operand(m, k, turn_a), operand(k, n, turn_b)}, product_noise(),
          [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Tensor target = in[0].slice(1, margin);
            const Tensor a = in[1].slice(1, margin);
            const Tensor b = in[2].slice(1, margin);
            if (!accumulate) target.fill_(std::numeric_limits<float>::quiet_NaN());
            kernels.matmul_(target, turn_a ? a.t() : a, turn_b ? b.t() : b, accumulate, 0.3);
            return {in[0]};
          },
          fmt::format("a transposed {}, b transposed {}, accumulate {}", turn_a, turn_b, accumulate));
    }
  }

  void experts() {
    const int64_t groups = size(5, 9);
    const int64_t tokens = size(37, 120);
    const int64_t choices = size(2, 3);
    const int64_t rows = tokens * choices;
    // A GPU has a path of its own for widths that are multiples of 8.
    const int64_t multiple = round_ % 2 == 0 ? 8 : 1;
    const int64_t n = multiple * size(7, 30);
    const int64_t k = multiple * size(9, 30);
    const Tensor ends = std::get<0>(integers(groups, rows + 1).sort());
    ends[0] = 0;
    ends[groups - 1] = rows;
    for (const bool turned : {false, true}) {
      run("grouped_matmul",
          {values({rows, n}), values({rows, k}), values({groups, turned ? n : k, turned ? k : n}), ends},
          product_noise(), [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            kernels.grouped_matmul_(in[0], in[1], turned ? in[2].mT() : in[2], RowGroups(in[3]), !turned,
                                    turned ? 1 : 0.7);
            return {in[0]};
          });
    }
    run("grouped_outer", {floats({groups, n, k}), values({rows, n}), values({rows, k}), ends},
        product_noise(), [](const Kernels& kernels, const Tensors& in) -> Tensors {
          kernels.grouped_outer_(in[0], in[1], in[2], RowGroups(in[3]), 0.7);
          return {in[0]};
        });
    const Tensor places = at::randperm(rows, generator_, at::kLong).view({tokens, choices});
    run("mix_rows", {values({tokens, n}), values({rows, n}), places, floats({tokens, choices})}, kFloatNoise,
        [](const Kernels& kernels, const Tensors& in) -> Tensors {
          const Tensor mixed = kernels.mix_rows(in[1], in[2], in[3]);
          return {mixed, kernels.mix_rows_backward_(in[0], in[1], in[2], in[3]), in[1]};
        });
  }

  void rms_norm() {
    for (const bool residual : {true, false}) {
      const int64_t tokens = size(37, 300);
      const int64_t width = 1 + size(71, 2100);
      const Tensor x = values({tokens, width});
      const Tensor weight = values({width});
      run("rms_norm", {x, values({tokens, width}), weight}, kFloatNoise,
          [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Normed normed = kernels.rms_norm_(in[0], only_if(residual, in[1]), in[2], 1e-2);
            return {normed.input, normed.output, normed.inverse_rms, in[0], in[1]};
          });
      run("rms_norm_backward", {x, weight, values({tokens, width}), values({tokens, width}), floats({width})},
          kFloatNoise, [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Normed normed = kernels.rms_norm_(in[0], {}, in[1], 1e-2);
            const Tensor again =
                kernels.rms_norm_backward_(in[2], {normed.input, {}, normed.inverse_rms}, in[1],
                                           only_if(residual, in[3]), only_if(residual, in[4]));
            return {in[2], in[3], in[4], again, again.cpu() == normed.output.cpu()};
          });
    }
  }

  void layer_norm() {
    for (const bool residual : {true, false}) {
      const int64_t tokens = size(37, 300);
      const int64_t width = 3 + size(69, 2100);
      const Tensor x = values({tokens, width}) + 2;
      const Tensor weight = values({width});
      const Tensor bias = values({width});
      run("layer_norm", {x, values({tokens, width}), weight, bias}, kFloatNoise,
          [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Normed normed = kernels.layer_norm_(in[0], only_if(residual, in[1]), in[2], in[3], 1e-2);
            return {normed.input, normed.output, normed.inverse_rms, in[0], in[1]};
          });
      run("layer_norm_backward",
          {x, weight, bias, values({tokens, width}), values({tokens, width}), floats({width}),
           floats({width})},
          kFloatNoise, [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Normed normed = kernels.layer_norm_(in[0], {}, in[1], in[2], 1e-2);
            const Tensor again = kernels.layer_norm_backward_(
                in[3], {normed.input, {}, normed.inverse_rms}, in[1], in[2], only_if(residual, in[4]),
                only_if(residual, in[5]), only_if(residual, in[6]));
            return {in[3], in[4], in[5], in[6], again, again.cpu() == normed.output.cpu()};
          });
    }
  }

  void head_norm() {
    const int64_t tokens = size(37, 300);
    const int64_t heads = size(3, 9);
    const int64_t head_size = 2 + size(62, 140);
    const bool plain = round_ % 2 == 0;
    const Tensors inputs{values({tokens, heads + 1, head_size}), values({tokens, heads + 2, head_size}),
                         values({head_size}), floats({head_size})};
    run("head_norm", inputs, kFloatNoise, [=](const Kernels& kernels, const Tensors& in) {
      const Tensor x = in[0].slice(1, 1);
      kernels.head_norm_(plain ? in[1].slice(1, 2) : x, x, in[2], 1e-2);
      return in;
    });
    run("head_norm_backward", inputs, kFloatNoise, [=](const Kernels& kernels, const Tensors& in) {
      kernels.head_norm_backward_(in[0].slice(1, 1), in[1].slice(1, 2), in[2], 1e-2, only_if(plain, in[3]));
      return in;
    });
  }

  void bias() {
    const int64_t tokens = size(37, 300);
    const int64_t width = size(72, 1100);
    run("bias", {values({tokens, width}), values({width}), floats({width})}, kFloatNoise,
        [](const Kernels& kernels, const Tensors& in) {
          kernels.bias_backward_(in[2], in[0]);
          kernels.add_bias_(in[0], in[1]);
          return in;
        });
  }

  void gelu() {
    for (const bool approximate : {false, true}) {
      const int64_t tokens = size(37, 100);
      const int64_t width = 20 + size(84, 2100);
      const Tensor x = values({tokens, width}, round_ == 3 ? 60 : 2);
      run("gelu", {x}, kFloatNoise, [=](const Kernels& kernels, const Tensors& in) -> Tensors {
        return {kernels.gelu(in[0], approximate), in[0]};
      });
      run("gelu_backward", {x, values({tokens, width})}, kFloatNoise,
          [=](const Kernels& kernels, const Tensors& in) {
            kernels.gelu_backward_(in[0], in[1], approximate);
            return in;
          });
    }
  }

  void rope() {
    for (const bool inverse : {false, true}) {
      const int64_t tokens = size(37, 300);
      const int64_t heads = size(3, 9);
      const int64_t head_size = 2 * size(32, 80);
      const bool in_place = inverse == (round_ % 2 == 1);
      run("rope",
          {values({tokens, heads + 1, head_size}), values({tokens, heads + 2, head_size}),
           floats({5, head_size}), integers(tokens, 5)},
          kFloatNoise, [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Tensor x = in[0].slice(1, 1);
            kernels.rope_(in_place ? x : in[1].slice(1, 2), x, in[2], in[3], inverse);
            return {in[0], in[1]};
          });
    }
  }

  void swiglu() {
    const int64_t tokens = size(37, 100);
    const int64_t width = size(104, 2100);
    // Gates of 100 overflow a careless exponential.
    const Tensor gate_up = values({tokens, 2 * width}, round_ == 3 ? 60 : 2);
    run("swiglu", {gate_up}, kFloatNoise,
        [](const Kernels& kernels, const Tensors& in) -> Tensors { return {kernels.swiglu(in[0]), in[0]}; });
    run("swiglu_backward", {gate_up, values({tokens, width})}, kFloatNoise,
        [](const Kernels& kernels, const Tensors& in) {
          kernels.swiglu_backward_(in[0], in[1]);
          return in;
        });
  }

  void attention() {
    const int64_t key_heads = size(2, 3);
    const int64_t heads = key_heads * size(2, 4);
    const int64_t head_size = round_ % 2 == 0 ? 64 >> draws_.below(round_ == 0 ? 1 : 3) : 1 + size(63, 135);
    const int64_t window = round_ % 3 == 1 ? 1 + size(0, 150) : 0;
    const bool has_cache = round_ >= 3;
    // Without a causal mask, a document may have fewer keys than queries.
    const bool causal = round_ % 3 != 2;
    std::vector<int32_t> queries{0};
    std::vector<int32_t> keys{0};
    for (const int64_t usual : {70, 1, 18}) {
      const int64_t length = round_ == 3 ? 1 : size(usual, strict_ ? 100 : 400);
      queries.push_back(queries.back() + static_cast<int32_t>(length));
      keys.push_back(keys.back() + static_cast<int32_t>(causal ? length + (has_cache ? size(0, 300) : 0)
                                                               : 1 + size(40, 300)));
    }
    // The key of a head is stored beside its query or value, as a fused projection leaves it.
    const Tensors inputs{values({queries.back(), heads + 1, head_size}, kQueryScale),
                         values({keys.back(), 2 * key_heads, head_size}),
                         values({queries.back(), heads, head_size})};
    for (const bool backward : {false, true}) {
      run(
          backward ? "attention_backward" : "attention", inputs, 2 * product_noise(),
          [&](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Documents documents(queries, keys, in[0].device(), causal);
            const Tensor query = in[0].slice(1, 1);
            const Tensors key_value = in[1].chunk(2, 1);
            const Attended attended = kernels.attention(query, key_value[0], key_value[1], documents, window);
            if (!backward) return {attended.output};
            const auto [query_gradient, key_gradient, value_gradient] = kernels.attention_backward(
                in[2], query, key_value[0], key_value[1], attended, documents, window);
            return {query_gradient, key_gradient, value_gradient};
          },
          fmt::format("queries {}, keys {}, window {}, causal {}", queries, keys, window, causal));
    }
  }

  void dropped_attention() {
    const int64_t key_heads = size(2, 3);
    const int64_t heads = key_heads * size(2, 3);
    const int64_t head_size = 1 + size(31, 70);
    const int64_t window = round_ % 3 == 1 ? 1 + size(0, 150) : 0;
    const auto count = static_cast<int32_t>(size(70, strict_ ? 100 : 300));
    const auto earlier = static_cast<int32_t>(size(40, 200));
    const uint64_t key = draws_.word();
    const Tensors inputs{values({count + 5, heads, head_size}, kQueryScale),
                         values({count + earlier + 5, 2 * key_heads, head_size}),
                         values({count + 5, heads, head_size}), integers(count + 5, 1000).to(at::kLong)};
    run("dropped_attention_backward", inputs, 2 * product_noise(),
        [&](const Kernels& kernels, const Tensors& in) -> Tensors {
          const Documents documents({0, 5, 5 + count}, {0, 5, 5 + earlier + count}, in[0].device());
          const AttentionDropout dropout{0.3, key, 3, in[3]};
          const Tensors key_value = in[1].chunk(2, 1);
          const Attended attended =
              kernels.dropped_attention(in[0], key_value[0], key_value[1], documents, window, dropout);
          const auto [query_gradient, key_gradient, value_gradient] = kernels.dropped_attention_backward(
              in[2], in[0], key_value[0], key_value[1], attended, documents, window, dropout);
          return {attended.output, query_gradient, key_gradient, value_gradient};
        });
  }

  void cross_entropy() {
    for (const double gradient_scale : {0.25, 0.0}) {
      const int64_t tokens = 1 + size(12, 40);
      const int64_t vocabulary = 1 + size(258, 9000);
      const int64_t padding = size(5, 16);
      run("cross_entropy",
          {values({tokens, vocabulary + padding}, round_ == 3 ? 60 : 3), integers(tokens, vocabulary)},
          kFloatNoise, [=](const Kernels& kernels, const Tensors& in) -> Tensors {
            const Tensor logits = in[0].narrow(1, 0, vocabulary);
            const Tensor losses = kernels.cross_entropy_(logits, in[1], gradient_scale);
            return {losses, logits, in[0].slice(1, vocabulary)};
          });
    }
  }

  void embedding() {
    const int64_t tokens = size(37, 300);
    const int64_t width = size(72, 1100);
    const int64_t vocabulary = size(19, 100);
    std::vector<int32_t> ids(tokens);
    for (int32_t& id : ids) id = static_cast<int32_t>(draws_.below(vocabulary));
    run("embedding_backward", {floats({vocabulary, width}), values({tokens, width})}, kFloatNoise,
        [&](const Kernels& kernels, const Tensors& in) -> Tensors {
          kernels.embedding_backward_(in[0], in[1], TokenGroups(ids, in[0].device()));
          return {in[0]};
        });
  }

  void optimizer() {
    const int64_t count = size(1003, 100000);
    run("add_squares", {at::full({1}, 7.0, at::kDouble), floats({count})}, kFloatNoise,
        [](const Kernels& kernels, const Tensors& in) -> Tensors {
          kernels.add_squares_(in[0], in[1]);
          return {in[0]};
        });
    const AdamStep step{.learning_rate = 0.1,
                        .beta1 = 0.9,
                        .beta2 = 0.95,
                        .epsilon = 1e-2,
                        .weight_decay = 0.2,
                        .clip_norm = round_ == 2 ? 0.0 : 2.0,
                        .step = size(3, 1000)};
    for (const double squared_norm : {9.0, 1.0, std::nan(""), std::numeric_limits<double>::infinity()}) {
      run(
          "adamw",
          {floats({count}), floats({count}), floats({count}), floats({count}).square(), values({count})},
          kFloatNoise,
          [&](const Kernels& kernels, const Tensors& in) {
            kernels.adamw_({in[0], in[1], in[2], in[3], only_if(type_ == at::kBFloat16, in[4])}, step,
                           upload(&squared_norm, 1, at::kDouble, in[0].device()));
            return in;
          },
          fmt::format("squared norm {}", squared_norm));
    }
  }

  void random_values() {
    const uint64_t key = draws_.word();
    const int64_t first = (int64_t{1} << 33) + size(1, 100);
    run("fill_normal", {floats({size(1003, 100000)})}, kFloatNoise,
        [=](const Kernels& kernels, const Tensors& in) {
          kernels.fill_normal_(in[0], key, first, 0.02);
          return in;
        });
    for (const bool accumulate : {false, true}) {
      const int64_t tokens = size(37, 100);
      const int64_t width = size(72, 2100);
      const bool in_place = !accumulate && round_ % 2 == 0;
      run("dropout",
          {values({tokens, width}), values({tokens, width}), integers(tokens, 1000).to(at::kLong) + first},
          kFloatNoise, [=](const Kernels& kernels, const Tensors& in) {
            kernels.dropout_(in[in_place ? 1 : 0], in[1], in[2], width % 7, key, 0.3, accumulate);
            return in;
          });
    }
  }

  void nf4() {
    const int64_t count = size(17472, 100000);
    const Tensor weights = floats({count});
    const Nf4Tensor quantized = nf4_quantize(weights);
    if (round_ > 0) {
      run("nf4_quantize", {weights}, TwinCase::kExact,
          [](const Kernels& /*kernels*/, const Tensors& in) -> Tensors {
            return {nf4_quantize(in[0]).codes};
          });
    }
    run("nf4_dequantize",
        {values({count}), quantized.codes, quantized.scale_codes, quantized.scale_scales,
         quantized.scale_offset},
        kFloatNoise, [](const Kernels& kernels, const Tensors& in) -> Tensors {
          kernels.nf4_dequantize_(in[0], {in[1], in[2], in[3], in[4]});
          return {in[0]};
        });
  }

  void fp8() {
    for (const at::ScalarType format : {at::kFloat8_e4m3fn, at::kFloat8_e5m2}) {
      const int64_t m = 16 * size(3, 12);
      const int64_t n = 16 * size(5, 12);
      const int64_t k = 16 * size(2, 12);
      const bool narrow = format == at::kFloat8_e4m3fn;
      const auto scalar = [](double value) { return at::full({1}, value, at::kFloat); };
      // The scale makes some values saturate; the old maximum is above the new one for one format only.
      run("fp8_cast",
          {floats({m, n}).to(format), floats({n, m}).to(format), values({m, n}), scalar(narrow ? 300 : 40000),
           scalar(narrow ? 0.5 : 50)},
          TwinCase::kExact, [&](const Kernels& kernels, const Tensors& in) {
            kernels.fp8_cast_(only_if(round_ != 2, in[0]), only_if(round_ != 3, in[1]), in[2], in[3], in[4]);
            return in;
          });
      // Tensor cores keep only about 13 bits of an FP8 product's partial sums.
      run("fp8_matmul",
          {narrow ? values({m, n}) : floats({m, n}), floats({m, k}).to(format),
           floats({n, k}).to(at::kFloat8_e4m3fn), scalar(0.3), scalar(1.7)},
          device_.is_cpu() ? kFloatNoise : kBf16Noise,
          [&](const Kernels& kernels, const Tensors& in) -> Tensors {
            kernels.fp8_matmul_(in[0], in[1], in[2], in[3], in[4], narrow == (round_ % 2 == 1));
            return {in[0]};
          });
    }
  }

  at::Device device_;
  at::ScalarType type_;
  Draws& draws_;
  const Visit& visit_;
  at::Generator generator_;
  int round_ = 0;
  bool strict_ = false;
};

}  // namespace

void for_each_twin_case(at::Device device, at::ScalarType type, CheckDepth depth,
                        int64_t whole_rows_head_size, Draws& draws, const Visit& visit) {
  CaseMaker maker(device, type, draws, visit);
  maker.make_all(depth);
  if (whole_rows_head_size > 0) maker.whole_rows_attention(whole_rows_head_size);
}

}  // namespace braise
