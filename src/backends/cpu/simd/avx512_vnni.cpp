// The decode kernel for int8 and int4 caches, on AVX-512's dot products of bytes and of bfloat16.
#include "backends/cpu/kernels/decode_int/attend.h"
#include "backends/cpu/kernels/decode_int/int4_keys.h"
#include "backends/cpu/kernels/decode_int/int4_values.h"
#include "backends/cpu/kernels/decode_int/int8.h"
#include "backends/cpu/simd/avx512_vbmi.h"

namespace foveal::cpu {
namespace {

struct Avx512Vnni : Avx512VbmiVector<Avx512Vnni> {
  /// Each lane of `codes` holds four unsigned bytes, and each of `query` four signed ones. With the intrinsic, GCC
  /// copies the sums around and loads the query again for each.
  FOVEAL_INLINE static void add_byte_dots(Bits codes, Int query, Int& sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(query));
  }

  /// The same with one word for all lanes, which the instruction broadcasts itself.
  FOVEAL_INLINE static void add_byte_dots(Bits codes, const int32_t& query, Int& sum) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(query));
  }

  FOVEAL_INLINE static Int nearest(Float x) { return __builtin_bit_cast(Int, _mm512_cvtps_epi32(x)); }

  FOVEAL_INLINE static void store_low_bytes(void* target, Int x) {
    _mm_storeu_epi8(target, _mm512_cvtepi32_epi8(__builtin_bit_cast(__m512i, x)));
  }

  /// Up to 64 codes, plus 128.
  FOVEAL_INLINE static Float load_unsigned(const int8_t* codes, int count) {
    return _mm512_castsi512_ps(load_first(codes, count) ^ _mm512_set1_epi8(-0x80));
  }

  /// Lane l gets the word at `at` in row l % 4.
  FOVEAL_INLINE static Float repeat_words(const int8_t* const (&rows)[4], int64_t at) {
    const auto read = [&](int k) { return _mm512_broadcastd_epi32(_mm_loadu_si32(rows[k] + at)); };
    const __m512i low = _mm512_unpacklo_epi32(read(0), read(1)), high = _mm512_unpacklo_epi32(read(2), read(3));
    return _mm512_castsi512_ps(_mm512_unpacklo_epi64(low, high));
  }

  /// Four weights times their scales, from repeat_words, as two pairs of bfloat16 that each fill a vector.
  FOVEAL_INLINE static void pair_weights(const float* weights, Float scales, Float (&pairs)[2]) {
    const Bits products = as_bits<Avx512Vnni>(_mm512_broadcast_f32x4(_mm_loadu_ps(weights)) * scales);
    const auto rounded = __builtin_bit_cast(__m512i, products + 0x8000U);
    pairs[0] = _mm512_castsi512_ps(_mm512_shuffle_epi8(rounded, _mm512_set1_epi32(0x07060302)));
    pairs[1] = _mm512_castsi512_ps(_mm512_shuffle_epi8(rounded, _mm512_set1_epi32(0x0f0e0b0a)));
  }

  /// Lane k of words[i] gets word i from `at` on in row k.
  FOVEAL_INLINE static void gather_words(const void* const* rows, int64_t at, Bits (&words)[8]) {
    const auto read = [=](int k) { return load_halves(static_cast<const char*>(rows[k]) + at); };
    Float x[8];
    FOVEAL_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int k = i % 4 + i / 4 * 8;
      x[i] = _mm512_castsi512_ps(_mm512_inserti64x4(_mm512_castsi256_si512(read(k)), read(k + 4), 1));
      if (i % 4 == 3) transpose_within_quarters(x + i - 3);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      words[i] = as_bits<Avx512Vnni>(_mm512_shuffle_f32x4(x[i], x[i + 4], 0x88));
      words[i + 4] = as_bits<Avx512Vnni>(_mm512_shuffle_f32x4(x[i], x[i + 4], 0xdd));
    }
  }

  /// The same for four words.
  FOVEAL_INLINE static void gather_words(const void* const* rows, int64_t at, Bits (&words)[4]) {
    const auto read = [=](int k) { return _mm_castsi128_ps(_mm_loadu_epi8(static_cast<const char*>(rows[k]) + at)); };
    Float x[4];
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) x[k] = join(read(k), read(k + 4), read(k + 8), read(k + 12));
    transpose_within_quarters(x);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = as_bits<Avx512Vnni>(x[i]);
  }

  /// In a table of 32.
  FOVEAL_INLINE static Float look_up_floats(const float* table, Bits indices) {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(table), __builtin_bit_cast(__m512i, indices),
                                  _mm512_loadu_ps(table + 16));
  }

  /// The int4 codes of kGroups of two rows, less 7.5, as bfloat16 with a word for each column.
  template <int kGroups>
  FOVEAL_INLINE static void pair_nibbles(const uint8_t* first, const uint8_t* second, Float (&words)[2 * kGroups]) {
    // Only the low five bits of a word choose its value, and the fifth makes no difference.
    static constexpr Table<1> kValues([](int byte) {
      return __builtin_bit_cast(uint32_t, static_cast<float>(byte / 2 % 16) - 7.5f) >> (16 + byte % 2 * 8);
    });
    // The low byte of a word is of the first group, and the high one of the second.
    static constexpr Table<1> kZip([](int byte) { return byte / 4 + byte / 2 % 2 * 32 + byte % 2 * 16; });
    const auto read = [](const uint8_t* row) {
      return kGroups == 2 ? load_halves(row) : _mm256_zextsi128_si256(_mm_loadu_epi8(row));
    };
    const __m512i codes =
        _mm512_permutexvar_epi8(kZip[0], _mm512_inserti64x4(_mm512_zextsi256_si512(read(first)), read(second), 1));
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i)
      words[i] = _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 4 * i), kValues[0]));
  }

  FOVEAL_INLINE static __m128 fma_entry(__m128 a, float b, __m128 c) { return _mm_fmadd_ps(a, _mm_set1_ps(b), c); }
};

using Int8 = Int8Products<Avx512Vnni>;

}  // namespace

constinit const IntegerDecodeKernels kAvx512Bf16IntegerDecode =
    kIntegerDecode<Avx512Vnni, Avx512Vnni, Int8, Int4Keys<Avx512Vnni>, Int8, Int4Values<Avx512Vnni>>;

}  // namespace foveal::cpu
