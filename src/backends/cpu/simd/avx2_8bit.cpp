// The 8-bit prefill kernel on AVX-VNNI.
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/simd/avx2.h"

namespace foveal::cpu {
namespace {

struct Avx2Bytes : Avx2Vector<Avx2Bytes> {
  /// With the intrinsic, GCC copies each sum to another register and back.
  FOVEAL_INLINE static Float dot_bytes(Float a, Float b, Float sum) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

}  // namespace

constinit const EightBitKernel kAvxVnniPrefill = EightBitPrefill<Avx2Bytes>::kKernel;

}  // namespace foveal::cpu
