// The prefill kernel on Intel's AMX, for bfloat16 tensors.
#include "backends/cpu/simd/amx.h"

#include "backends/cpu/kernels/backward/gradients.h"
#include "backends/cpu/kernels/prefill_amx/attend.h"
#include "backends/cpu/kernels/prefill_amx/gradients.h"

namespace foveal::cpu {
namespace {

struct Amx : AmxVector<Amx> {};

}  // namespace

constinit const AttentionKernel kAmxPrefill = Gradients<Amx, AmxGradients<Amx>>::added_to(AmxPrefill<Amx>::kKernel);

}  // namespace foveal::cpu
