// The 8-bit prefill kernel and the integer decode kernel on AVX-VNNI.
#include "backends/cpu/kernels/decode_int/byte_products.h"
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/kernels/prefill_8bit/dot_products.h"
#include "backends/cpu/simd/avx2_bytes.h"

namespace foveal::cpu {
namespace {

struct Avx2Bytes : Avx2ByteVector<Avx2Bytes> {
  static constexpr bool kSignedKeys = false, kSignedValues = true;
  static constexpr int kDepth = kBytesPerWord;

  FOVEAL_INLINE static Float dot_keys(Float k, Float q, Float sum) {
    return __builtin_bit_cast(
        Float, dot_small(__builtin_bit_cast(Bits, k), __builtin_bit_cast(Bits, q), __builtin_bit_cast(Int, sum)));
  }
  FOVEAL_INLINE static Float dot_values(Float v, Float p, Float sum) { return dot_keys(p, v, sum); }
};

}  // namespace

constinit const EightBitKernel kAvxVnniPrefill = EightBitPrefill<Avx2Bytes, ByteDotProducts<Avx2Bytes>>::kKernel;
constinit const IntegerDecodeKernels kAvxVnniIntegerDecode = kByteDecode<Avx2Bytes>;

}  // namespace foveal::cpu
