// The decode kernel for int8 and int4 caches, on AVX-512's dot products of bytes and of bfloat16.
#include "backends/cpu/kernels/decode/attend.h"
#include "backends/cpu/kernels/decode_int/keys.h"
#include "backends/cpu/kernels/decode_int/values.h"
#include "backends/cpu/simd/avx512_vbmi.h"

namespace foveal::cpu {
namespace {

struct Avx512Vnni : Avx512VbmiVector<Avx512Vnni> {
  /// Each lane of `codes` holds four unsigned bytes, and `query` four signed ones. GCC would broadcast those with
  /// another instruction.
  FOVEAL_INLINE static void add_byte_dots(Bits codes, const int32_t& query, Int& sum) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(codes), "m"(query));
  }

  FOVEAL_INLINE static Int nearest(Float x) { return __builtin_bit_cast(Int, _mm512_cvtps_epi32(x)); }

  FOVEAL_INLINE static void store_low_bytes(void* target, Int x) {
    _mm_storeu_epi8(target, _mm512_cvtepi32_epi8(__builtin_bit_cast(__m512i, x)));
  }

  /// As bfloat16, one after the other.
  FOVEAL_INLINE static Float round_both(Float first, Float second) {
    return __builtin_bit_cast(Float, _mm512_cvtne2ps_pbh(second, first));
  }

  /// Lane k of words[i] gets word i of the `bytes` from `at` on in row k, of which it reads at most 64. Those of int8
  /// get 128 added.
  template <int kFormat>
  FOVEAL_INLINE static void transpose_codes(const void* const* rows, int64_t at, int bytes, Float* words) {
    Float x[kLanes];
    FOVEAL_UNROLL
    for (int k = 0; k < kLanes; ++k) {
      const __m512i codes = load_first(static_cast<const char*>(rows[k]) + at, bytes);
      x[k] = _mm512_castsi512_ps(kFormat == gpu::kInt8Rows ? codes ^ _mm512_set1_epi8(-0x80) : codes);
    }
    transpose(x);
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) words[i] = x[i];
  }

  /// Lane k of words[i] gets word i from `at` on in row k.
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

  /// The codes of kGroups of two rows as bfloat16, with a word for each column. Those of int4 are less 7.5.
  template <int kFormat, int kGroups>
  FOVEAL_INLINE static void pair_codes(const uint8_t* first, const uint8_t* second, Float (&words)[4]) {
    if constexpr (kFormat == gpu::kInt8Rows) {
      pair_rows(reinterpret_cast<const int8_t*>(first), reinterpret_cast<const int8_t*>(second), kGroups * kGroup,
                words);
    } else {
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
  }

  FOVEAL_INLINE static __m128 fma_entry(__m128 a, float b, __m128 c) { return _mm_fmadd_ps(a, _mm_set1_ps(b), c); }

  /// From 16 entries of four floats, a vector of each of their lanes.
  FOVEAL_INLINE static void load_by_row(const float* entries, Float (&rows)[4]) {
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = load_pieces(entries + 4 * i, 16);
    transpose_within_quarters(rows);
  }
};

/// See FloatProducts.
template <int kKeyFormat>
struct IntegerProducts : IntegerKeys<Avx512Vnni, kKeyFormat> {
  static void multiply_pv(const StreamedRows<Avx512Vnni>& values, const float* p, int rows, float* pv) {
    if (values.integers == gpu::kInt8Rows)
      return IntegerValues<Avx512Vnni, gpu::kInt8Rows>::multiply_pv(values, p, rows, pv);
    IntegerValues<Avx512Vnni, gpu::kInt4Rows>::multiply_pv(values, p, rows, pv);
  }
};

template <class Products>
constexpr AttentionKernel kKernelOf = {.pack_queries = Products::pack_queries,
                                       .attend = Decode<Avx512Vnni, Products>::attend,
                                       .unpack_acc = Decode<Avx512Vnni, Products>::unpack_acc};

}  // namespace

constinit const AttentionKernel kAvx512Int8Decode = kKernelOf<IntegerProducts<gpu::kInt8Rows>>;
constinit const AttentionKernel kAvx512Int4Decode = kKernelOf<IntegerProducts<gpu::kInt4Rows>>;

}  // namespace foveal::cpu
