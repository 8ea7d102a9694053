// The decode kernel on AVX-512's bfloat16 dot products, for a bfloat16 or fp8 cache.
#include "backends/cpu/simd/avx512_vbmi.h"

#include "backends/cpu/kernels/decode/attend.h"
#include "backends/cpu/kernels/decode_bf16/products.h"

namespace foveal::cpu {
namespace {

struct Avx512Vbmi : Avx512VbmiVector<Avx512Vbmi> {};

using Products = DotProducts<Avx512Vbmi>;
using Kernel = Decode<Avx512Vbmi, Products>;

}  // namespace

constinit const AttentionKernel kAvx512Bf16Decode = [] {
  AttentionKernel kernel = Kernel::kKernel;
  kernel.pack_queries = Products::pack_queries;
  return kernel;
}();

}  // namespace foveal::cpu
