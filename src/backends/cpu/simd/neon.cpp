// The kernels for NEON, which every AArch64 processor has.
#include "backends/cpu/simd/neon.h"

#include "backends/cpu/kernels/all.h"

namespace foveal::cpu {
namespace {

struct Neon : NeonVector<Neon> {};

}  // namespace

constinit const Kernels kNeonKernels = kKernelsFor<Neon>;

}  // namespace foveal::cpu
