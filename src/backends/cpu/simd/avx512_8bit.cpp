// The 8-bit prefill kernel on AVX-512 VNNI.
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/simd/avx512.h"

namespace foveal::cpu {
namespace {

struct Avx512Bytes : Avx512Vector<Avx512Bytes> {
  /// With the intrinsic, GCC copies each sum to another register and back.
  FOVEAL_INLINE static Float dot_bytes(Float a, Float b, Float sum) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

}  // namespace

constinit const EightBitKernel kAvx512VnniPrefill = EightBitPrefill<Avx512Bytes>::kKernel;

}  // namespace foveal::cpu
