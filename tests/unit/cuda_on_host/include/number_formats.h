#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

// What the kernels use of CUDA's vector types, cuda_bf16.h and cuda_fp8.h.
// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.

struct alignas(8) uint2 {
  uint32_t x, y;
};

struct alignas(8) float2 {
  float x, y;
};

class __nv_bfloat16 {
 public:
  __nv_bfloat16() = default;
  // To the nearest, and in a tie to the even one.
  explicit __nv_bfloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16(x), __nv_bfloat16(y)};
}

inline __nv_bfloat162 __hmul2(__nv_bfloat162 a, __nv_bfloat162 b) {
  return __floats2bfloat162_rn(static_cast<float>(a.x) * static_cast<float>(b.x),
                               static_cast<float>(a.y) * static_cast<float>(b.y));
}

enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };
enum __nv_saturation_t { __NV_SATFINITE };

uint16_t __nv_cvt_float2_to_fp8x2(float2 values, __nv_saturation_t saturation,
                                  __nv_fp8_interpretation_t format);

// NOLINTEND(bugprone-reserved-identifier)
