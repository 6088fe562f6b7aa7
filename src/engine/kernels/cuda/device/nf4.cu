// The conversion from NF4, and products that convert as they go.
#include "engine/kernels/cuda/device/common.cuh"
#include "engine/kernels/nf4_tables.h"

namespace braise::cuda {
namespace {

__device__ const Nf4Tables nf4_tables = kNf4Tables;
constexpr int kNf4Levels = 16;
constexpr int kNf4PacksPerThread = 4;

template <typename T, int N>
__global__ void nf4_dequantize(Nf4Dequantize arguments) {
  auto& levels = shared<float[kNf4Levels]>();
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

constexpr int kProductRows = 4;

// A warp takes one row of the weight against kProductRows of x. Past x's last row, that one is repeated.
template <typename T, int N>
__global__ void __launch_bounds__(kThreads) nf4_product(Nf4Product arguments) {
  auto& levels = shared<float[kNf4Levels]>();
  if (threadIdx.x < kNf4Levels) levels[threadIdx.x] = nf4_tables.levels[threadIdx.x];
  __syncthreads();
  const int64_t row_tiles = divide_up(arguments.rows, kProductRows);
  const int64_t first_row = blockIdx.x % row_tiles * kProductRows;
  const int64_t column = blockIdx.x / row_tiles * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (column >= arguments.columns) return;
  const int64_t start = start_of_row(arguments.weight_rows, column);
  const float offset = *arguments.scale_offset;
  Floats<kProductRows> sums{};
  for (int64_t k = threadIdx.x % kWarp * N; k < arguments.depth; k += kWarp * N) {
    const int64_t block = (start + k) / kNf4Block;
    const float level = nf4_tables.scale_levels[arguments.scale_codes[block]];
    const float scale = __fadd_rn(__fmul_rn(level, arguments.scale_scales[block / kNf4ScaleBlock]), offset);
    const auto codes =
        *reinterpret_cast<const Pack<uint8_t, (N + 1) / 2>*>(arguments.codes + (start + k) / 2);
    Floats<N> weights;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const unsigned pair = codes.values[i / 2];
      weights[i] = rounded<T>(levels[(N == 1 ? k : i) % 2 == 0 ? pair >> 4 : pair & 15] * scale);
    }
#pragma unroll
    for (int row = 0; row < kProductRows; ++row) {
      const int64_t at = min(first_row + row, arguments.rows - 1) * arguments.x_stride + k;
      const Floats<N> x = load<N>(static_cast<const T*>(arguments.x) + at);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[row] += x[i] * weights[i];
    }
  }
#pragma unroll
  for (int row = 0; row < kProductRows; ++row) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      sums[row] += __shfl_xor_sync(0xffffffffU, sums[row], distance);
    if (threadIdx.x % kWarp != 0 || first_row + row >= arguments.rows) continue;
    T& out = static_cast<T*>(arguments.out)[(first_row + row) * arguments.out_stride + column];
    out = static_cast<T>(arguments.accumulate ? static_cast<float>(out) + sums[row] : sums[row]);
  }
}

}  // namespace

void launch_nf4_product(const Nf4Product& arguments, Type type, cudaStream_t stream) {
  dispatch(type, {arguments.depth, arguments.x_stride}, {arguments.x, arguments.codes},
           [&]<typename T, int N>() {
             const int64_t blocks =
                 divide_up(arguments.columns, kThreads / kWarp) * divide_up(arguments.rows, kProductRows);
             launch<nf4_product<T, N>>(blocks, kThreads, 0, stream, arguments);
           });
}

void launch_nf4_dequantize(const Nf4Dequantize& arguments, Type type, cudaStream_t stream) {
  dispatch(type, {arguments.count}, {arguments.out, arguments.codes}, [&]<typename T, int N>() {
    const int64_t blocks = divide_up(arguments.count, N * kNf4PacksPerThread * kThreads);
    launch<nf4_dequantize<T, N>>(blocks, kThreads, 0, stream, arguments);
  });
}

}  // namespace braise::cuda
