// The vector type for AVX2 with what kernels/decode_int/byte_products.h asks. It uses VNNI if the including file may.
#pragma once

#include "backends/cpu/simd/avx2.h"

// With the intrinsics, GCC copies each sum to another register and back.
#ifdef __AVX512VNNI__
#define FOVEAL_VNNI(instruction, a, b, sum) asm(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define FOVEAL_VNNI(instruction, a, b, sum) asm("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

namespace foveal::cpu {

template <class Local>
struct Avx2ByteVector : Avx2Vector<Local> {
  using Base = Avx2Vector<Local>;
  using typename Base::Float, typename Base::Int, typename Base::Bits;
  static constexpr bool kMixedSigns = true;

  template <class Vector>
  FOVEAL_INLINE static __m256i raw(Vector x) {
    return __builtin_bit_cast(__m256i, x);
  }
  FOVEAL_INLINE static Bits bits(__m256i x) { return __builtin_bit_cast(Bits, x); }
  FOVEAL_INLINE static Int ints(__m256i x) { return __builtin_bit_cast(Int, x); }

  FOVEAL_INLINE static Int nearest(Float x) { return ints(_mm256_cvtps_epi32(x)); }
  FOVEAL_INLINE static __m128 fma_entry(__m128 a, float b, __m128 c) { return _mm_fmadd_ps(a, _mm_set1_ps(b), c); }

  FOVEAL_INLINE static void gather_words(const void* const* rows, int64_t at, Bits (&words)[4]) {
    const auto read = [=](int k) { return Base::load_halves(static_cast<const char*>(rows[k]) + at); };
    Float x[4];
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) x[k] = _mm256_castsi256_ps(_mm256_set_m128i(read(k + 4), read(k)));
    Base::transpose_within_quarters(x);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = bits(raw(x[i]));
  }

  FOVEAL_INLINE static void interleave_bytes(Bits (&x)[4]) {
    const __m256i a = _mm256_unpacklo_epi8(raw(x[0]), raw(x[1])), b = _mm256_unpacklo_epi8(raw(x[2]), raw(x[3]));
    const __m256i c = _mm256_unpackhi_epi8(raw(x[0]), raw(x[1])), d = _mm256_unpackhi_epi8(raw(x[2]), raw(x[3]));
    x[0] = bits(_mm256_unpacklo_epi16(a, b));
    x[1] = bits(_mm256_unpackhi_epi16(a, b));
    x[2] = bits(_mm256_unpacklo_epi16(c, d));
    x[3] = bits(_mm256_unpackhi_epi16(c, d));
  }

  FOVEAL_INLINE static Bits levels(const uint8_t* codes, int32_t flip, int /*vector*/) {
    const __m128i table = _mm_setr_epi8(-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15);
    const Bits both = bits(_mm256_broadcastsi128_si256(Base::load_halves(codes))) ^ static_cast<uint32_t>(flip);
    const Bits nibbles = both >> Bits{0, 0, 0, 0, 4, 4, 4, 4} & 0x0f0f0f0fU;
    return bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), raw(nibbles)));
  }

  FOVEAL_INLINE static Bits low_bytes(Int x) {
    return bits(_mm256_shuffle_epi8(raw(x), _mm256_set1_epi32(0x0c080400)));
  }

  /// The first word has the even numbers as int16, and the second the odd ones.
  FOVEAL_INLINE static Bits wide_words(Int x) {
    return bits(_mm256_shuffle_epi8(raw(x), _mm256_set1_epi64x(0x0d0c050409080100)));
  }

  template <int kPart>
  FOVEAL_INLINE static Bits wide_codes(Bits codes) {
    return bits(_mm256_srai_epi16(kPart == 0 ? _mm256_slli_epi16(raw(codes), 8) : raw(codes), 8));
  }

  FOVEAL_INLINE static Int join_wide(Int first, Int second) { return first + second; }

#ifdef FOVEAL_VNNI
  FOVEAL_INLINE static Int dot_wide(Bits codes, Bits words, Int sum) {
    FOVEAL_VNNI("vpdpwssd", codes, words, sum);
    return sum;
  }

  /// Here the bytes may have any size.
  FOVEAL_INLINE static Int dot_small(Bits a, Bits b, Int sum) {
    FOVEAL_VNNI("vpdpbusd", a, b, sum);
    return sum;
  }
  FOVEAL_INLINE static int32_t start_small(int32_t n) { return n; }
  FOVEAL_INLINE static Int finish_small(Int sum) { return sum; }
#else
  FOVEAL_INLINE static Int dot_wide(Bits codes, Bits words, Int sum) {
    return sum + ints(_mm256_madd_epi16(raw(codes), raw(words)));
  }

  /// The sum is of two int16.
  FOVEAL_INLINE static Int dot_small(Bits a, Bits b, Int sum) {
    return ints(_mm256_add_epi16(raw(sum), _mm256_maddubs_epi16(raw(a), raw(b))));
  }
  FOVEAL_INLINE static int32_t start_small(int32_t n) { return n & 0xffff; }
  FOVEAL_INLINE static Int finish_small(Int sum) { return ints(_mm256_madd_epi16(raw(sum), _mm256_set1_epi16(1))); }
#endif
};

}  // namespace foveal::cpu
