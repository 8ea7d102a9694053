// The 8-bit prefill kernel and the integer decode kernel on NEON's dot products. Those take two signed operands or two
// unsigned ones.
#include "backends/cpu/kernels/decode_int/byte_products.h"
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/kernels/prefill_8bit/dot_products.h"
#include "backends/cpu/simd/neon.h"

namespace foveal::cpu {
namespace {

struct NeonDot : NeonVector<NeonDot> {
  static constexpr bool kSignedKeys = true, kSignedValues = false, kMixedSigns = false;
  static constexpr int kDepth = kBytesPerWord;

  template <class To, class From>
  FOVEAL_INLINE static To as(From x) {
    return __builtin_bit_cast(To, x);
  }

  FOVEAL_INLINE static Float dot_keys(Float k, Float q, Float sum) {
    return as<Float>(vdotq_s32(as<Int>(sum), as<int8x16_t>(q), as<int8x16_t>(k)));
  }
  FOVEAL_INLINE static Float dot_values(Float v, Float p, Float sum) {
    return as<Float>(vdotq_u32(as<Bits>(sum), as<uint8x16_t>(p), as<uint8x16_t>(v)));
  }

  FOVEAL_INLINE static Float second_bytes(const Float (&x)[4]) {
    const auto low_halves = [&](int i) {
      return as<uint8x16_t>(vtrn1q_u16(as<uint16x8_t>(x[i]), as<uint16x8_t>(x[i + 2])));
    };
    return as<Float>(vtrn2q_u8(low_halves(0), low_halves(1)));
  }

  FOVEAL_INLINE static Int nearest(Float x) { return vcvtnq_s32_f32(x); }
  FOVEAL_INLINE static Entry fma_entry(Entry a, float b, Entry c) { return vfmaq_n_f32(c, a, b); }
  FOVEAL_INLINE static Float load_pieces(const float* source, int64_t /*stride*/) { return vld1q_f32(source); }
  FOVEAL_INLINE static void transpose_within_quarters(Float (&x)[4]) { transpose(x); }

  FOVEAL_INLINE static void gather_words(const void* const* rows, int64_t at, Bits (&words)[4]) {
    Float x[4];
    FOVEAL_UNROLL
    for (int k = 0; k < 4; ++k) x[k] = as<Float>(vld1q_u8(static_cast<const uint8_t*>(rows[k]) + at));
    transpose(x);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = as<Bits>(x[i]);
  }

  FOVEAL_INLINE static void interleave_bytes(Bits (&x)[4]) {
    const auto first = vzipq_u8(as<uint8x16_t>(x[0]), as<uint8x16_t>(x[1]));
    const auto second = vzipq_u8(as<uint8x16_t>(x[2]), as<uint8x16_t>(x[3]));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const auto a = as<uint16x8_t>(first.val[i / 2]), b = as<uint16x8_t>(second.val[i / 2]);
      x[i] = as<Bits>(vzip1q_u16(a, b));
      x[i + 1] = as<Bits>(vzip2q_u16(a, b));
    }
  }

  FOVEAL_INLINE static Bits levels(const uint8_t* codes, int32_t flip, int vector) {
    const int8x16_t table = {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15};
    const uint8x16_t both = vld1q_u8(codes) ^ as<uint8x16_t>(vdupq_n_s32(flip));
    return as<Bits>(vqtbl1q_s8(table, vector == 0 ? both & vdupq_n_u8(15) : vshrq_n_u8(both, 4)));
  }

  FOVEAL_INLINE static Bits low_bytes(Int x) {
    return as<Bits>(vqtbl1q_u8(as<uint8x16_t>(x), uint8x16_t{0, 4, 8, 12, 1, 5, 9, 13}));
  }
  /// The first word has the numbers' low digits, and the second their high ones. Both are signed bytes.
  FOVEAL_INLINE static Bits wide_words(Int x) { return low_bytes((x + 128) ^ 128); }

  template <int kPart>
  FOVEAL_INLINE static Bits wide_codes(Bits codes) {
    return codes;
  }
  FOVEAL_INLINE static Int dot_wide(Bits codes, Bits words, Int sum) { return dot_small(codes, words, sum); }
  FOVEAL_INLINE static Int join_wide(Int low, Int high) { return low + high * 256; }

  FOVEAL_INLINE static Int dot_small(Bits a, Bits b, Int sum) {
    return vdotq_s32(sum, as<int8x16_t>(a), as<int8x16_t>(b));
  }
  FOVEAL_INLINE static int32_t start_small(int32_t n) { return n; }
  FOVEAL_INLINE static Int finish_small(Int sum) { return sum; }
};

}  // namespace

constinit const EightBitKernel kNeonDotPrefill = EightBitPrefill<NeonDot, ByteDotProducts<NeonDot>>::kKernel;
constinit const IntegerDecodeKernels kNeonIntegerDecode = kByteDecode<NeonDot>;

}  // namespace foveal::cpu
