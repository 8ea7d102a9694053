// The vector type for decoding on AVX-512's bfloat16 dot products. VBMI's byte permutes widen fp8 and int8 by looking
// them up in a table.
#pragma once

#include "backends/cpu/simd/avx512_bf16.h"
#include "problem/fp8.h"

namespace foveal::cpu {

/// An element of a cache that takes a byte. An int8 cache holds no -128.
template <class T>
concept Code = Fp8<T> || std::is_same_v<T, int8_t>;

/// The bytes of kVectors vectors.
template <class V, int kVectors>
struct ByteTable {
  template <class ByteAt>
  consteval explicit ByteTable(const ByteAt& byte_at) {
    for (int i = 0; i < kVectors * 64; ++i) bytes[i] = static_cast<uint8_t>(byte_at(i));
  }

  __m512i operator[](int64_t vector) const { return _mm512_load_si512(bytes + vector * 64); }

  alignas(64) uint8_t bytes[kVectors * 64]{};
};

/// The bits of bfloat16 for a code without its sign. As in other kernels, e4m3 comes out kE4m3Factor times too small.
template <Code T>
constexpr uint32_t widened(int code) {
  if (std::is_same_v<T, int8_t>) return __builtin_bit_cast(uint32_t, static_cast<float>(code)) >> 16;
  constexpr bool kE4m3 = std::is_same_v<T, E4m3>;
  constexpr int kMantissas = kE4m3 ? 8 : 4, kInfiniteCode = 0x7c;
  if (code > (kE4m3 ? 0x7e : kInfiniteCode)) return 0x7fc0;
  if (!kE4m3 && code == kInfiniteCode) return 0x7f80;
  const int exponent = code / kMantissas, mantissa = code % kMantissas;
  const int64_t units = exponent == 0 ? mantissa : int64_t{kMantissas + mantissa} << (exponent - 1);
  const float least = kE4m3 ? 0x1p-9f / static_cast<float>(gpu::kE4m3Factor) : 0x1p-16f;
  return __builtin_bit_cast(uint32_t, static_cast<float>(units) * least) >> 16;
}

/// look_up gives the code in this byte that place among its results.
template <class V>
constexpr int place_of(int byte) {
  return byte / 16 * 8 + byte % 8 + byte % 16 / 8 * 32;
}

template <class Local>
struct Avx512VbmiVector : Avx512Bf16Vector<Local> {
  using typename Avx512Vector<Local>::Float;
  template <int kVectors>
  using Table = ByteTable<Local, kVectors>;

  static constexpr int kDotColumns = 64;

  /// kDotColumns of a row as words of bfloat16, with zeros from `count` on.
  FOVEAL_INLINE static void pair_columns(const BFloat* row, int count, Float (&words)[2]) {
    words[0] = _mm512_castsi512_ps(load_first(row, 2 * count));
    words[1] = _mm512_castsi512_ps(load_first(row + 32, 2 * count - 64));
  }

  template <Fp8 T>
  FOVEAL_INLINE static void pair_columns(const T* row, int count, Float (&words)[2]) {
    static constexpr Table<1> kOrder([](int byte) { return place_of<Local>(byte); });
    look_up<T>(_mm512_permutexvar_epi8(kOrder[0], load_first(row, count)), words);
  }

  /// kDotColumns of two rows, with a word for each column.
  FOVEAL_INLINE static void pair_rows(const BFloat* first, const BFloat* second, int count, Float (&words)[4]) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const int column = i * 16, bytes = 2 * (count - column);
      __m512i a = load_first(first + column, bytes), b = load_first(second + column, bytes);
      asm("" : "+v"(a), "+v"(b));  // GCC would load each twice.
      words[i] = _mm512_castsi512_ps(zip_words(a, b, 0));
      words[i + 1] = _mm512_castsi512_ps(zip_words(a, b, 1));
    }
  }

  template <Code T>
  FOVEAL_INLINE static void pair_rows(const T* first, const T* second, int count, Float (&words)[4]) {
    static constexpr Table<2> kZip(
        [](int byte) { return byte / 64 * 32 + place_of<Local>(byte % 64) / 2 + byte % 2 * 64; });
    const __m512i a = load_first(first, count), b = load_first(second, count);
    look_up<T>(_mm512_permutex2var_epi8(a, kZip[0], b), words);
    look_up<T>(_mm512_permutex2var_epi8(a, kZip[1], b), words + 2);
  }

  /// Lane l of sums[k][j] is a term of key k's score for row (l ^ j) % 4. Stores the four scores of each of the first
  /// rows.
  FOVEAL_INLINE static void store_mixed_sums(const Float (&sums)[4][4], int rows, float* scores, int64_t stride) {
    Float keys[4];  // Each quarter has a term for each row.
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) {
      const Float low = sums[k][0] + _mm512_permute_ps(sums[k][1], 0xb1);
      const Float high = sums[k][2] + _mm512_permute_ps(sums[k][3], 0xb1);
      keys[k] = low + _mm512_permute_ps(high, 0x4e);
    }
    store_quarters(add_quarters(keys), rows, scores, stride);
  }

  /// Lane 4 r + k gets the sum of lane r of the quarters of x[k]. They are floats or integers.
  template <class Vector>
  FOVEAL_INLINE static Vector add_quarters(const Vector (&x)[4]) {
    const auto in = [](Vector vector) { return __builtin_bit_cast(__m512, vector); };
    const auto sum = [](__m512 a, __m512 b) { return __builtin_bit_cast(Vector, a) + __builtin_bit_cast(Vector, b); };
    const auto halves = [&](int k) {
      return in(
          sum(_mm512_shuffle_f32x4(in(x[k]), in(x[k + 1]), 0x44), _mm512_shuffle_f32x4(in(x[k]), in(x[k + 1]), 0xee)));
    };
    const __m512 a = halves(0), b = halves(2);
    const __m512i first = _mm512_setr_epi32(0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27);
    const __m512i second = _mm512_add_epi32(first, _mm512_set1_epi32(4));
    return sum(_mm512_permutex2var_ps(a, first, b), _mm512_permutex2var_ps(a, second, b));
  }

  /// Stores the first quarters, `stride` apart.
  FOVEAL_INLINE static void store_quarters(Float by_row, int rows, float* scores, int64_t stride) {
    _mm_storeu_ps(scores, _mm512_castps512_ps128(by_row));
    if (rows > 1) _mm_storeu_ps(scores + stride, _mm512_extractf32x4_ps(by_row, 1));
    if (rows > 2) _mm_storeu_ps(scores + 2 * stride, _mm512_extractf32x4_ps(by_row, 2));
    if (rows > 3) _mm_storeu_ps(scores + 3 * stride, _mm512_extractf32x4_ps(by_row, 3));
  }

 protected:
  /// Interleaves the 16-bit words of that half of both.
  FOVEAL_INLINE static __m512i zip_words(__m512i a, __m512i b, int half) {
    static constexpr Table<2> kZip([](int byte) { return byte % 2 == 0 ? byte / 4 + byte / 2 % 2 * 32 : 0; });
    return _mm512_permutex2var_epi16(a, kZip[half], b);
  }

  /// Reads no more than `bytes`, which may be negative.
  FOVEAL_INLINE static __m512i load_first(const void* source, int bytes) {
    if (__builtin_constant_p(bytes) && bytes >= 64) return _mm512_loadu_si512(source);
    const uint64_t mask = bytes >= 64 ? ~uint64_t{0} : (uint64_t{1} << (bytes > 0 ? bytes : 0)) - 1;
    return _mm512_maskz_loadu_epi8(mask, source);
  }

  /// Widens 64 codes into two vectors.
  template <Code T>
  FOVEAL_INLINE static void look_up(__m512i codes, Float* words) {
    static constexpr Table<2> kLow([](int code) { return widened<T>(code); });
    static constexpr Table<2> kHigh([](int code) { return widened<T>(code) >> 8; });
    const __m512i sizes = Fp8<T> ? codes : _mm512_abs_epi8(codes);
    const __m512i low = _mm512_permutex2var_epi8(kLow[0], sizes, kLow[1]);
    const __m512i high = _mm512_permutex2var_epi8(kHigh[0], sizes, kHigh[1]) | (codes & _mm512_set1_epi8(-0x80));
    words[0] = _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high));
    words[1] = _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high));
  }
};

}  // namespace foveal::cpu
