// Draws a token from each row of logits without sorting it. A token's gap is how far its logit lies below the
// largest, and top-k and top-p each come down to the widest gap that is kept. A block takes a row.
#include <cfloat>

#include "engine/kernels/cuda/device/common.cuh"

namespace braise::cuda {
namespace {

constexpr int kSamplingThreads = 1024;

struct GapRow {
  const float* logits;
  int width;
  float largest, temperature;

  __device__ float gap(int id) const { return largest - logits[id]; }
  __device__ float weight(int id) const { return expf(-gap(id) / temperature); }

  // Of the tokens whose gap is at most `widest`: the sum of their weights, or their number.
  __device__ float amount_within(float widest, bool weighed) const {
    float sum = 0;
    for (int id = static_cast<int>(threadIdx.x); id < width; id += static_cast<int>(blockDim.x)) {
      if (gap(id) <= widest) sum += weighed ? weight(id) : 1.0F;
    }
    return reduce_block(sum, Sum{});
  }

  // The least gap up to `widest` within which the amount reaches `wanted`. Gaps are ordered as their bits
  // are.
  __device__ float gap_that_reaches(float wanted, float widest, bool weighed) const {
    uint32_t low = 0;
    for (auto high = bits_as<uint32_t>(widest); low < high;) {
      const uint32_t middle = low + (high - low) / 2;
      if (amount_within(bits_as<float>(middle), weighed) >= wanted) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return bits_as<float>(low);
  }
};

__global__ void __launch_bounds__(kSamplingThreads) sample(Sample arguments) {
  const int first = static_cast<int>(threadIdx.x);
  const int step = static_cast<int>(blockDim.x);
  GapRow row{arguments.logits + int64_t{blockIdx.x} * arguments.width, arguments.width, -FLT_MAX,
             arguments.temperature};
  float damaged = 0;
  for (int id = first; id < row.width; id += step) {
    row.largest = fmaxf(row.largest, row.logits[id]);
    if (!(fabsf(row.logits[id]) <= FLT_MAX)) damaged = 1;
  }
  row.largest = reduce_block(row.largest, Largest{});
  if (reduce_block(damaged, Largest{}) > 0) {
    if (first == 0) arguments.ids[blockIdx.x] = -1;
    return;
  }

  const bool greedy = arguments.temperature <= 0;
  float widest = greedy ? 0 : FLT_MAX;
  if (!greedy && arguments.top_k > 0 && arguments.top_k < row.width)
    widest = row.gap_that_reaches(static_cast<float>(arguments.top_k), widest, /*weighed=*/false);
  if (!greedy && arguments.top_p < 1)
    widest =
        row.gap_that_reaches(arguments.top_p * row.amount_within(widest, true), widest, /*weighed=*/true);

  float best = 0;
  int winner = 0;
  for (int id = first; id < row.width; id += step) {
    if (row.gap(id) > widest) continue;
    const float speed = greedy ? 1 : row.weight(id) / race_time(arguments.keys[blockIdx.x], id);
    if (speed > best) {
      best = speed;
      winner = id;
    }
  }
  // Of equals the first wins. A float holds any id exactly.
  const bool leads = best == reduce_block(best, Largest{});
  const float negated = reduce_block(leads ? -static_cast<float>(winner) : -FLT_MAX, Largest{});
  if (first == 0) arguments.ids[blockIdx.x] = static_cast<int32_t>(-negated);
}

}  // namespace

void launch_sample(const Sample& arguments, cudaStream_t stream) {
  launch<sample>(arguments.rows, threads_for(divide_up(arguments.width, 4), kSamplingThreads), 0, stream,
                 arguments);
}

}  // namespace braise::cuda
