// The prefill kernel on AVX-512's bfloat16 dot products, for bfloat16 tensors.
#include "backends/cpu/simd/avx512_bf16.h"

#include "backends/cpu/kernels/backward/gradients.h"
#include "backends/cpu/kernels/prefill/attend.h"

namespace foveal::cpu {
namespace {

struct Avx512Bf16 : Avx512Bf16Vector<Avx512Bf16> {};

}  // namespace

constinit const AttentionKernel kAvx512Bf16Prefill = Gradients<Avx512Bf16>::added_to(Prefill<Avx512Bf16>::kKernel);

}  // namespace foveal::cpu
