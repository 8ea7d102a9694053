// The 8-bit floats e4m3 (with no infinity) and e5m2. The CPU compiles this file too, so all back ends store one code.
#pragma once

#include "problem/shared_code.h"

#ifndef FV_KERNEL
namespace foveal::gpu {
#endif

// Rounds to the nearest, and a tie to the even one. What is too large, infinity too, gives the largest finite value.
template <int MANTISSA>
FV_SHARED_INLINE uint32_t encode_fp8(float x) {
  const uint32_t bias = MANTISSA == 3 ? 7 : 15, dropped = 23 - MANTISSA;
  const uint32_t largest = bits_of(MANTISSA == 3 ? 448.0f : 57344.0f), least_normal = (128 - bias) << 23;
  const uint32_t sign = bits_of(x) >> 31 << 7, size = bits_of(x) & 0x7fffffffu;
  const uint32_t kept = size < largest ? size : largest;
  // Beside this number, a float's last bit is worth the least code, so adding it does the rounding.
  const uint32_t anchor = least_normal + (dropped << 23);
  const uint32_t subnormal = bits_of(float_of(kept) + float_of(anchor)) - anchor;
  const uint32_t normal = (kept - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (kept >> dropped & 1)) >> dropped;
  return sign | (size > 0x7f800000u ? 0x7fu : kept < least_normal ? subnormal : normal);
}

// The two codes in the high bytes of a word's halves, as float16. Those of e4m3 come out kE4m3Factor times too small.
template <int MANTISSA>
FV_SHARED_INLINE uint32_t fp8_as_halves(uint32_t codes) {
  if (MANTISSA == 2) return codes & 0xff00ff00u;
  const uint32_t sizes = codes >> 1 & 0x3f803f80u, nans = (sizes + 0x00800080u) & 0x40004000u;
  return (codes & 0x80008000u) | sizes | nans;
}

enum : int32_t { kE4m3Factor = 256 };

#ifndef FV_KERNEL
}  // namespace foveal::gpu
#endif
