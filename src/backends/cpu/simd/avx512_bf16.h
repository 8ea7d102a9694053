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

  /// Pairs the two halves of what round_both gives, lane by lane.
  static Float interleave(Float halves) {
    const Bits order = __builtin_bit_cast(Bits, lane_numbers<Local>()) * 0x10001U + 0x100000U;
    return _mm512_castsi512_ps(
        _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, order), _mm512_castps_si512(halves)));
  }

  /// Rounds both to bfloat16, and pairs them lane by lane.
  static Float pair(Float low, Float high) { return interleave(round_both(low, high)); }

  /// Pairs two vectors of 2 kLanes bfloat16, element by element.
  FOVEAL_INLINE static void zip(Float low, Float high, Float (&pairs)[2]) {
    const auto spread = [](Float x) {
      return _mm512_permutexvar_epi64(_mm512_set_epi64(7, 3, 6, 2, 5, 1, 4, 0), _mm512_castps_si512(x));
    };
    pairs[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi16(spread(low), spread(high)));
    pairs[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi16(spread(low), spread(high)));
  }

  /// 2 kLanes bfloat16 as they lie. Those from `count` on are not read, and are zero.
  static Float load_pairs(const BFloat* source, int count) {
    return _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(count < 32 ? (1U << count) - 1 : ~0U, source));
  }

  /// Stores the two halves of a vector apart.
  static void store_apart(float* first, float* second, Float x) {
    _mm256_storeu_ps(first, _mm512_castps512_ps256(x));
    _mm256_storeu_ps(second, _mm512_extractf32x8_ps(x, 1));
  }

  /// Subnormals become zero, as they do in the kernels' other arithmetic.
  static void store_rounded(BFloat* target, Float x) {
    Avx512Vector<Local>::store_halves(target, __builtin_bit_cast(__m256i, _mm512_cvtneps_pbh(x)));
  }

  /// Rounds to bfloat16, and stores the kLanes / 2 words that neighbouring lanes make.
  static void store_pairs(float* target, Float x) { store_rounded(reinterpret_cast<BFloat*>(target), x); }
};

}  // namespace foveal::cpu
