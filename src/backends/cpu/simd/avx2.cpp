// The kernels for AVX2 with FMA and F16C.
#include "backends/cpu/simd/avx2.h"

#include "backends/cpu/kernels/all.h"

namespace foveal::cpu {
namespace {

struct Avx2 : Avx2Vector<Avx2> {};

}  // namespace

constinit const Kernels kAvx2Kernels = kKernelsFor<Avx2>;

}  // namespace foveal::cpu
