// The vector type for AVX2 with FMA and F16C, shared by the builds with and without AVX-VNNI.
#pragma once

#include <immintrin.h>

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

/// `Local` is a type local to the including file, which makes these functions local too.
template <class Local>
struct Avx2Vector {
  static constexpr int kLanes = 8, kRegisters = 16;
  using Float = float __attribute__((vector_size(32)));
  using Int = int32_t __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));

  static Float splat(float x) { return _mm256_set1_ps(x); }
  static Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
  static Float max(Float a, Float b) { return _mm256_max_ps(a, b); }
  static Float min(Float a, Float b) { return _mm256_min_ps(a, b); }
  static Float sqrt(Float x) { return _mm256_sqrt_ps(x); }
  static uint32_t lane_bits(Int x) { return _mm256_movemask_ps(__builtin_bit_cast(__m256, x)); }

  static __m128i load_halves(const void* source) { return _mm_loadu_si128(static_cast<const __m128i_u*>(source)); }
  static void store_halves(void* target, __m128i x) { _mm_storeu_si128(static_cast<__m128i_u*>(target), x); }

  static Float widen(const Half* source) { return _mm256_cvtph_ps(load_halves(source)); }
  static Float widen(const BFloat* source) {
    // A broadcast load and one shuffle within the 128-bit halves cost less than a zero extension and a shift.
    const __m256i spread = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                            -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(source)), spread));
  }
  static Int widen(const Flag* source) { return __builtin_bit_cast(Int, _mm256_cvtepu8_epi32(_mm_loadu_si64(source))); }
  static __m128i extend(const void* source) { return _mm_cvtepi8_epi16(_mm_loadu_si64(source)); }
  template <class T>
  static Float load_pieces(const T* source, int64_t stride) {
    return _mm256_castsi256_ps(_mm256_set_m128i(load_halves(source + stride), load_halves(source)));
  }

  static void narrow(Half* target, Float x) { store_halves(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
  static void narrow(BFloat* target, Bits x) {
    const auto words = __builtin_bit_cast(__m256i, x);
    store_halves(target, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }

  /// Byte i of each word is byte 1 of that word of x[i].
  FOVEAL_INLINE static Float second_bytes(const Float (&x)[4]) {
    const auto low_halves = [&](int i) {
      return _mm256_blend_epi16(_mm256_castps_si256(x[i]), _mm256_slli_epi32(_mm256_castps_si256(x[i + 2]), 16), 0xaa);
    };
    return _mm256_castsi256_ps(_mm256_srli_epi16(low_halves(0), 8) | (low_halves(1) & _mm256_set1_epi16(-0x100)));
  }

  /// Of four vectors, as two squares side by side.
  FOVEAL_INLINE static void transpose_within_quarters(Float* x) {
    const Float a = _mm256_shuffle_ps(x[0], x[1], 0x44), b = _mm256_shuffle_ps(x[2], x[3], 0x44);
    const Float c = _mm256_shuffle_ps(x[0], x[1], 0xee), d = _mm256_shuffle_ps(x[2], x[3], 0xee);
    x[0] = _mm256_shuffle_ps(a, b, 0x88);
    x[1] = _mm256_shuffle_ps(a, b, 0xdd);
    x[2] = _mm256_shuffle_ps(c, d, 0x88);
    x[3] = _mm256_shuffle_ps(c, d, 0xdd);
  }

  FOVEAL_INLINE static void transpose(Float (&x)[kLanes]) {
    Float quads[kLanes];
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) quads[i] = x[i];
    transpose_within_quarters(quads);
    transpose_within_quarters(quads + 4);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      x[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      x[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
  }

  FOVEAL_INLINE static void sum4(const Float (&x)[4], float* target) {
    const Float a = _mm256_shuffle_ps(x[0], x[1], 0x44) + _mm256_shuffle_ps(x[0], x[1], 0xee);
    const Float b = _mm256_shuffle_ps(x[2], x[3], 0x44) + _mm256_shuffle_ps(x[2], x[3], 0xee);
    const Float halves = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
    _mm_storeu_ps(target, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  }
};

}  // namespace foveal::cpu
