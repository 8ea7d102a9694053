// The 8-bit prefill kernel on AVX-VNNI.
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/kernels/prefill_8bit/dot_products.h"
#include "backends/cpu/simd/avx2.h"

namespace foveal::cpu {
namespace {

struct Avx2Bytes : Avx2Vector<Avx2Bytes> {
  static constexpr bool kSignedKeys = false, kSignedValues = true;
  static constexpr int kDepth = kBytesPerWord;

  /// With the intrinsic, GCC copies each sum to another register and back.
  FOVEAL_INLINE static Float dot_keys(Float k, Float q, Float sum) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(k), "x"(q));
    return sum;
  }
  FOVEAL_INLINE static Float dot_values(Float v, Float p, Float sum) { return dot_keys(p, v, sum); }
};

}  // namespace

constinit const EightBitKernel kAvxVnniPrefill = EightBitPrefill<Avx2Bytes, DotProducts<Avx2Bytes>>::kKernel;

}  // namespace foveal::cpu
