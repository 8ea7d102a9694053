// The vector type for AVX-512 F, DQ, BW and VL, shared by the builds with and without bfloat16 dot products.
#pragma once

// GCC 12 takes the deliberately undefined vectors inside its own intrinsics for mistakes.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

/// `Local` is a type local to the including file, which makes these functions local too.
template <class Local>
struct Avx512Vector {
  static constexpr int kLanes = 16, kRegisters = 32;
  using Float = float __attribute__((vector_size(64)));
  using Int = int32_t __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));

  static Float splat(float x) { return _mm512_set1_ps(x); }
  static Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
  static Float max(Float a, Float b) { return _mm512_max_ps(a, b); }
  static Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
  static Float sqrt(Float x) { return _mm512_sqrt_ps(x); }
  static uint32_t lane_bits(Int x) { return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, x)); }
  /// x minus the nearest integer; zero if x is infinite.
  static Float fraction(Float x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
  /// The same, rounding down.
  static Float above_floor(Float x) { return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC); }
  /// x * 2^floor(power).
  static Float scale(Float x, Float power) { return _mm512_scalef_ps(x, power); }

  static __m256i load_halves(const void* source) { return _mm256_loadu_si256(static_cast<const __m256i_u*>(source)); }
  static void store_halves(void* target, __m256i x) { _mm256_storeu_si256(static_cast<__m256i_u*>(target), x); }

  static Float widen(const Half* source) { return _mm512_cvtph_ps(load_halves(source)); }
  static Float widen(const BFloat* source) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(source)), 16));
  }
  static Int widen(const Flag* source) { return __builtin_bit_cast(Int, _mm512_cvtepu8_epi32(_mm_loadu_epi8(source))); }
  static __m256i extend(const void* source) { return _mm256_cvtepi8_epi16(_mm_loadu_epi8(source)); }

  FOVEAL_INLINE static Float join(__m128 a, __m128 b, __m128 c, __m128 d) {
    return _mm512_insertf32x4(_mm512_insertf32x4(_mm512_insertf32x4(_mm512_zextps128_ps512(a), b, 1), c, 2), d, 3);
  }

  template <class T>
  FOVEAL_INLINE static Float load_pieces(const T* source, int64_t stride) {
    const auto piece = [=](int i) { return _mm_castsi128_ps(_mm_loadu_epi8(source + i * stride)); };
    return join(piece(0), piece(1), piece(2), piece(3));
  }

  template <class T>
  FOVEAL_INLINE static void copy_first(const T* source, int count, T* target) {
    const auto lanes = static_cast<__mmask16>((1U << count) - 1);
    if constexpr (sizeof(T) == 1) _mm_storeu_epi8(target, _mm_maskz_loadu_epi8(lanes, source));
    if constexpr (sizeof(T) == 2) store_halves(target, _mm256_maskz_loadu_epi16(lanes, source));
    if constexpr (sizeof(T) == 4) _mm512_storeu_ps(target, _mm512_maskz_loadu_ps(lanes, source));
  }

  static void narrow(Half* target, Float x) { store_halves(target, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
  static void narrow(BFloat* target, Bits x) {
    store_halves(target, _mm512_cvtepi32_epi16(__builtin_bit_cast(__m512i, x)));
  }

  /// Byte i of each word is byte 1 of that word of x[i].
  FOVEAL_INLINE static Float second_bytes(const Float (&x)[4]) {
    const __m512i second = _mm512_set4_epi32(0x0d0d0d0d, 0x09090909, 0x05050505, 0x01010101);
    __m512i joined = _mm512_castps_si512(x[1]);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i != 1)
        joined = _mm512_mask_shuffle_epi8(joined, 0x1111111111111111U << i, _mm512_castps_si512(x[i]), second);
    }
    return _mm512_castsi512_ps(joined);
  }

  /// Of four vectors, as four squares side by side.
  FOVEAL_INLINE static void transpose_within_quarters(Float* x) {
    const Float a = _mm512_shuffle_ps(x[0], x[1], 0x44), b = _mm512_shuffle_ps(x[2], x[3], 0x44);
    const Float c = _mm512_shuffle_ps(x[0], x[1], 0xee), d = _mm512_shuffle_ps(x[2], x[3], 0xee);
    x[0] = _mm512_shuffle_ps(a, b, 0x88);
    x[1] = _mm512_shuffle_ps(a, b, 0xdd);
    x[2] = _mm512_shuffle_ps(c, d, 0x88);
    x[3] = _mm512_shuffle_ps(c, d, 0xdd);
  }

  FOVEAL_INLINE static void transpose(Float (&x)[kLanes]) {
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; i += 4) transpose_within_quarters(x + i);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Float a = _mm512_shuffle_f32x4(x[i], x[i + 4], 0x44);
      const Float b = _mm512_shuffle_f32x4(x[i + 8], x[i + 12], 0x44);
      const Float c = _mm512_shuffle_f32x4(x[i], x[i + 4], 0xee);
      const Float d = _mm512_shuffle_f32x4(x[i + 8], x[i + 12], 0xee);
      x[i] = _mm512_shuffle_f32x4(a, b, 0x88);
      x[i + 4] = _mm512_shuffle_f32x4(a, b, 0xdd);
      x[i + 8] = _mm512_shuffle_f32x4(c, d, 0x88);
      x[i + 12] = _mm512_shuffle_f32x4(c, d, 0xdd);
    }
  }

  FOVEAL_INLINE static void sum4(const Float (&x)[4], float* target) {
    const Float a = _mm512_shuffle_ps(x[0], x[1], 0x44) + _mm512_shuffle_ps(x[0], x[1], 0xee);
    const Float b = _mm512_shuffle_ps(x[2], x[3], 0x44) + _mm512_shuffle_ps(x[2], x[3], 0xee);
    const Float quarters = _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
    const __m256 halves = _mm512_castps512_ps256(quarters) + _mm512_extractf32x8_ps(quarters, 1);
    _mm_storeu_ps(target, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  }
};

}  // namespace foveal::cpu
