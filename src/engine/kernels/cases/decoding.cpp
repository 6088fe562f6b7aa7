// Cases for the operations that only generation uses.
#include <ATen/ATen.h>
#include <fmt/format.h>

#include <cmath>

#include "base/numbers.h"
#include "engine/kernels/cases/maker.h"
#include "engine/kernels/nf4_tables.h"

namespace braise {

void CaseMaker::thin_products() {
  for (const bool accumulate : {false, true}) {
    const int64_t rows = size(accumulate ? 8 : 1, 60);
    const int64_t columns = size(38, 100);
    const int64_t depth = size(accumulate ? 800 : 72, 1700);
    run("thin_matmul", {values({rows, columns + 3}), values({rows, depth + 8}), values({columns, depth})},
        product_noise(type_), [=](const Kernels& kernels, const Tensors& in) -> Tensors {
          kernels.thin_matmul_(in[0].narrow(1, 2, columns), in[1].narrow(1, 0, depth), in[2], accumulate,
                               0.5);
          return {in[0]};
        });
  }

  // Three of every five rows, from the second on, and all of each but its first block.
  const int64_t rows = size(5, 9);
  const int64_t columns = size(10, 20);
  const int64_t depth = size(2, 14) * kNf4Block;
  const int64_t stride = depth + kNf4Block;
  const Nf4Rows placement{2 * stride + kNf4Block, stride, 1, 3, 5 * stride};
  const Nf4Tensor quantized = nf4_quantize(floats({(columns / 3 + 1) * 5 * stride}));
  const bool odd = round_ % 2 == 1;
  run("nf4_matmul",
      {values({rows, columns + 3}), values({rows, depth + (odd ? 1 : 8)}), quantized.codes,
       quantized.scale_codes, quantized.scale_scales, quantized.scale_offset},
      product_noise(type_), [=](const Kernels& kernels, const Tensors& in) -> Tensors {
        kernels.nf4_matmul_(in[0].narrow(1, 2, columns), in[1].narrow(1, 0, depth),
                            {{in[2], in[3], in[4], in[5]}, placement}, /*accumulate=*/odd);
        return {in[0]};
      });
}

void CaseMaker::paged_attention() {
  const int64_t key_heads = size(2, 2);
  const int64_t heads = key_heads * size(2, 7);
  const int64_t head_size = round_ == 1 ? 10 : round_ == 2 ? 128 : size(64, 100);
  const int64_t window = round_ % 2 == 0 ? 0 : size(0, 400);
  const std::vector<int32_t> lengths = {static_cast<int32_t>(size(19, 40)),
                                        static_cast<int32_t>(kKeyChunk + size(7, 300))};
  const int64_t width = divide_up(lengths[1], kPageTokens);
  // The pages are in no order, and their places that hold no token are NaN.
  const Tensor pages = at::randperm(2 * width, generator_, options_.dtype(at::kInt)).view({2, width});
  const Tensor every_place =
      (pages.unsqueeze(2) * kPageTokens + at::arange(kPageTokens, pages.options())).flatten(1);
  const Tensor places =
      at::cat({every_place[0].narrow(0, 0, lengths[0]), every_place[1].narrow(0, 0, lengths[1])});
  run(
      "paged_attention",
      {values({2, heads + 1, head_size}, kQueryScale), values({places.numel(), 2 * key_heads + 1, head_size}),
       places, pages},
      product_noise(type_),
      [&](const Kernels& kernels, const Tensors& in) -> Tensors {
        const Tensor pool = at::full({2 * width, key_heads, 2, kPageTokens, head_size}, NAN, in[0].options());
        kernels.store_in_pages_(pool, in[1].narrow(1, 1, 2 * key_heads), in[2]);
        return {kernels.paged_attention(in[0].narrow(1, 0, heads), pool,
                                        {in[3], on_device(lengths, in[0].device()), lengths[1]}, window)};
      },
      fmt::format("window {}", window));
}

void CaseMaker::sampling() {
  constexpr int64_t kRows = 4;
  const int64_t vocabulary = size(203, 1500);
  for (const Sampling& sampling : {Sampling{.temperature = 0}, Sampling{.temperature = 1.5},
                                   Sampling{2, size(9, 50), 1}, Sampling{0.8, round_ % 2 * 40L, 0.7}}) {
    // Halves make equal logits, and the last row is damaged.
    const Tensor logits = floats({kRows, vocabulary}).mul_(4).round_().div_(2);
    logits[-1][draws_.below(vocabulary)].fill_(round_ % 2 == 0 ? NAN : INFINITY);
    run(
        "sample", {logits, integers(kRows, 1 << 30).to(at::kLong) * 0x1234567}, TwinCase::kExact,
        [=](const Kernels& kernels, const Tensors& in) -> Tensors {
          return {kernels.sample(in[0], in[1], sampling)};
        },
        fmt::format("temperature {}, top-k {}, top-p {}", sampling.temperature, sampling.top_k,
                    sampling.top_p));
  }
}

}  // namespace braise
