// The 8-bit prefill kernel and an integer decode kernel on AVX-512 VNNI.
#include "backends/cpu/kernels/decode_int/byte_products.h"
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/kernels/prefill_8bit/dot_products.h"
#include "backends/cpu/simd/avx512.h"
// After that one, which quietens the intrinsics
#include "backends/cpu/simd/avx2_bytes.h"

namespace foveal::cpu {
namespace {

struct Avx512Bytes : Avx512Vector<Avx512Bytes> {
  static constexpr bool kSignedKeys = false, kSignedValues = true;
  static constexpr int kDepth = kBytesPerWord;

  /// With the intrinsic, GCC copies each sum to another register and back.
  FOVEAL_INLINE static Float dot_keys(Float k, Float q, Float sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(k), "v"(q));
    return sum;
  }
  FOVEAL_INLINE static Float dot_values(Float v, Float p, Float sum) { return dot_keys(p, v, sum); }
};

/// The decode products take at most a group of columns at a time.
struct HalfWidth : Avx2ByteVector<HalfWidth> {
  static constexpr int kRegisters = 32;
};

}  // namespace

constinit const EightBitKernel kAvx512VnniPrefill = EightBitPrefill<Avx512Bytes, ByteDotProducts<Avx512Bytes>>::kKernel;
constinit const IntegerDecodeKernels kAvx512VnniIntegerDecode = kByteDecode<Avx512Bytes, HalfWidth>;

}  // namespace foveal::cpu
