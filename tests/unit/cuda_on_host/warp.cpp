// The instructions that a warp's lanes run together, as the PTX manual defines them.
#include <bit>
#include <cstdint>

#include "simulator.h"

namespace braise {
namespace {

// Of the 8 x 8 matrix that is word `word` of the lanes.
uint32_t bits_at(const simulator::LaneWords* lanes, int word, int row, int column) {
  return lanes[4 * row + column / 2].words[word] >> 16 * (column % 2) & 0xffff;
}

float value_at(const simulator::LaneWords* lanes, int word, int row, int column) {
  return std::bit_cast<float>(bits_at(lanes, word, row, column) << 16);
}

}  // namespace

uint64_t simulator::shuffle_xor(uint64_t value, int distance) {
  const LaneWords* lanes =
      exchange_in_warp("shfl", {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)});
  const LaneWords& other = lanes[lane() ^ distance];
  return uint64_t{other.words[1]} << 32 | other.words[0];
}

namespace cuda {

uint32_t transpose_8x8(uint32_t word) {
  const simulator::LaneWords* lanes = simulator::exchange_in_warp("movmatrix", {word});
  const int row = simulator::lane() / 4;
  const int column = simulator::lane() % 4 * 2;
  return bits_at(lanes, 0, column, row) | bits_at(lanes, 0, column + 1, row) << 16;
}

void multiply_16x8x16(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const simulator::LaneWords* lanes =
      simulator::exchange_in_warp("mma", {a[0], a[1], a[2], a[3], b[0], b[1]});
  const int row = simulator::lane() / 4;
  const int first_column = simulator::lane() % 4 * 2;
  for (int index = 0; index < 4; ++index) {
    const int is_lower = index / 2;
    float sum = sums[index];
    for (int k = 0; k < 16; ++k) {
      sum += value_at(lanes, is_lower + k / 8 * 2, row, k % 8) *
             value_at(lanes, 4 + k / 8, first_column + index % 2, k % 8);
    }
    sums[index] = sum;
  }
}

}  // namespace cuda
}  // namespace braise
