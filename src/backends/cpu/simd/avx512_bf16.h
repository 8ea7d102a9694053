// The vector type for AVX-512 with its bfloat16 instructions.
#pragma once

#include "backends/cpu/simd/avx512.h"

namespace foveal::cpu {

template <class Local>
struct Avx512Bf16Vector : Avx512Vector<Local> {
  using typename Avx512Vector<Local>::Float, typename Avx512Vector<Local>::Bits;

  /// Each lane of a and b holds two bfloat16.
  static Float dot(Float a, Float b, Float sum) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }

  /// As bfloat16, one after the other.
  static Float round_both(Float first, Float second) {
    return __builtin_bit_cast(Float, _mm512_cvtne2ps_pbh(second, first));
  }

  /// Rounds both to bfloat16, and pairs them lane by lane.
  static Float pair(Float low, Float high) {
    const Bits interleave = __builtin_bit_cast(Bits, lane_numbers<Local>()) * 0x10001U + 0x100000U;
    const auto halves = _mm512_castps_si512(round_both(low, high));
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, interleave), halves));
  }

  /// Rounds to bfloat16, and stores the kLanes / 2 words that neighbouring lanes make.
  static void store_pairs(float* target, Float x) {
    Avx512Vector<Local>::store_halves(target, __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(x)));
  }
};

}  // namespace foveal::cpu
