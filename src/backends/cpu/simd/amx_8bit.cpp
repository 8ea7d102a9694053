// The 8-bit prefill kernel on Intel's AMX.
#include "backends/cpu/kernels/prefill_8bit/amx_products.h"
#include "backends/cpu/kernels/prefill_8bit/attend.h"
#include "backends/cpu/simd/amx.h"

namespace foveal::cpu {
namespace {

struct AmxBytes : AmxVector<AmxBytes> {
  static constexpr bool kSignedKeys = true, kSignedValues = true;
  static constexpr int kDepth = kAmxSide * kBytesPerWord;
};

}  // namespace

constinit const EightBitKernel kAmx8BitPrefill = EightBitPrefill<AmxBytes, AmxByteProducts<AmxBytes>>::kKernel;

}  // namespace foveal::cpu
