// Conversions from NF4 and to FP8.
#include <cuda_fp8.h>

#include "kernels/cuda/common.cuh"
#include "kernels/nf4_tables.h"

namespace braise::cuda {
namespace {

__device__ const Nf4Tables nf4_tables = kNf4Tables;
constexpr int kNf4Levels = 16;
constexpr int kNf4PacksPerThread = 4;

template <typename T, int N>
__global__ void nf4_dequantize(Nf4Dequantize arguments) {
  __shared__ float levels[kNf4Levels];
  if (threadIdx.x < kNf4Levels) levels[threadIdx.x] = nf4_tables.levels[threadIdx.x];
  __syncthreads();
  const float offset = *arguments.scale_offset;
  const int64_t first = (int64_t{blockIdx.x} * kNf4PacksPerThread * kThreads + threadIdx.x) * N;
  // Loading all before storing any keeps enough reads in flight: each is only a few bytes.
  float scales[kNf4PacksPerThread];
  Pack<uint8_t, (N + 1) / 2> codes[kNf4PacksPerThread];
#pragma unroll
  for (int part = 0; part < kNf4PacksPerThread; ++part) {
    const int64_t index = min(first + part * kThreads * N, arguments.count - N);
    const int64_t block = index / kNf4Block;
    const float level = nf4_tables.scale_levels[arguments.scale_codes[block]];
    // Rounded twice, as bitsandbytes does, and never fused.
    scales[part] = __fadd_rn(__fmul_rn(level, arguments.scale_scales[block / kNf4ScaleBlock]), offset);
    codes[part] = *reinterpret_cast<const Pack<uint8_t, (N + 1) / 2>*>(arguments.codes + index / 2);
  }
#pragma unroll
  for (int part = 0; part < kNf4PacksPerThread; ++part) {
    const int64_t index = first + part * kThreads * N;
    if (index >= arguments.count) return;
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const unsigned pair = codes[part].values[i / 2];
      const bool is_first = (N == 1 ? index : i) % 2 == 0;
      values[i] = levels[is_first ? pair >> 4 : pair & 15] * scales[part];
    }
    store(static_cast<T*>(arguments.out) + index, values);
  }
}

// A thread converts a square of kSide x kSide values, and a block a square of kSquares x kSquares of those.
constexpr int kSide = 8;
constexpr int kSquares = 16;
constexpr int kTile = kSide * kSquares;

template <__nv_fp8_interpretation_t Format>
__device__ uint32_t four_to_fp8(const float* values, float scale) {
  const uint32_t low =
      __nv_cvt_float2_to_fp8x2({values[0] * scale, values[1] * scale}, __NV_SATFINITE, Format);
  const uint32_t high =
      __nv_cvt_float2_to_fp8x2({values[2] * scale, values[3] * scale}, __NV_SATFINITE, Format);
  return low | high << 16;
}

// Byte `index` of each of four words.
__device__ uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int index) {
  const uint32_t selector = index | (index + 4) << 4;
  return __byte_perm(__byte_perm(a, b, selector), __byte_perm(c, d, selector), 0x5410);
}

template <typename T, __nv_fp8_interpretation_t Format>
__global__ void __launch_bounds__(kSquares* kSquares) fp8_cast(Fp8Cast arguments, unsigned tiles_per_row) {
  __shared__ uint2 exchange[kTile][kSquares];
  const int across = threadIdx.x % kSquares;
  const int down = threadIdx.x / kSquares;
  const int64_t top = int64_t{blockIdx.x / tiles_per_row} * kTile;
  const int64_t left = int64_t{blockIdx.x % tiles_per_row} * kTile;
  const float scale = *arguments.scale;

  // Without their signs, floats are ordered as their bits are, with NaN on top.
  uint32_t largest = 0;
  if (top + down * kSide < arguments.rows && left + across * kSide < arguments.width) {
    const int64_t start = (top + down * kSide) * arguments.width + left + across * kSide;
    uint2 lines[kSide];
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      const Floats<kSide> x =
          load<kSide>(static_cast<const T*>(arguments.x) + start + line * arguments.width);
#pragma unroll
      for (int i = 0; i < kSide; ++i) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffffU);
      lines[line] = {four_to_fp8<Format>(x.values, scale), four_to_fp8<Format>(x.values + 4, scale)};
    }
    if (arguments.plain) {
      uint8_t* plain = static_cast<uint8_t*>(arguments.plain) + start;
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        *reinterpret_cast<uint2*>(plain + line * arguments.width) = lines[line];
      }
    }
    if (arguments.transposed) {
#pragma unroll
      for (int column = 0; column < kSide; ++column) {
        const auto word = [&](int line) { return column < 4 ? lines[line].x : lines[line].y; };
        // The exclusive or spreads both this write and the read below over all banks.
        exchange[across * kSide + column][down ^ across] = {
            gather_bytes(word(0), word(1), word(2), word(3), column % 4),
            gather_bytes(word(4), word(5), word(6), word(7), column % 4)};
      }
    }
  }

  largest = reduce_block(largest, Largest{});  // Its barriers also publish `exchange`.
  // The maximum of integers does not depend on the order.
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(arguments.amax), largest);

  if (arguments.transposed && left + down * kSide < arguments.width &&
      top + across * kSide < arguments.rows) {
    uint8_t* transposed = static_cast<uint8_t*>(arguments.transposed) +
                          (left + down * kSide) * arguments.rows + top + across * kSide;
#pragma unroll
    for (int line = 0; line < kSide; ++line) {
      *reinterpret_cast<uint2*>(transposed + line * arguments.rows) =
          exchange[down * kSide + line][across ^ down];
    }
  }
}

}  // namespace

void launch_nf4_dequantize(const Nf4Dequantize& arguments, Type type, cudaStream_t stream) {
  dispatch("nf4_dequantize", type, {arguments.count}, {arguments.out, arguments.codes},
           [&]<typename T, int N>() {
             const int64_t blocks = divide_up(arguments.count, N * kNf4PacksPerThread * kThreads);
             nf4_dequantize<T, N><<<blocks, kThreads, 0, stream>>>(arguments);
           });
}

void launch_fp8_cast(const Fp8Cast& arguments, Type type, Type format, cudaStream_t stream) {
  if (!aligned({arguments.plain, arguments.transposed, arguments.x})) {
    check(cudaErrorMisalignedAddress, "fp8_cast");
  }
  const bool e4m3 = format == Type::kE4M3;
  const auto kernel = type == Type::kFloat32
                          ? (e4m3 ? fp8_cast<float, __NV_E4M3> : fp8_cast<float, __NV_E5M2>)
                          : (e4m3 ? fp8_cast<BFloat16, __NV_E4M3> : fp8_cast<BFloat16, __NV_E5M2>);
  const int64_t tiles_per_row = divide_up(arguments.width, kTile);
  const int64_t tiles = divide_up(arguments.rows, kTile) * tiles_per_row;
  kernel<<<tiles, kSquares * kSquares, 0, stream>>>(arguments, tiles_per_row);
  check(cudaGetLastError(), "fp8_cast");
}

}  // namespace braise::cuda
