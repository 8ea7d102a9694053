// The integer decode kernel for AVX2 without VNNI.
#include "backends/cpu/kernels/decode_int/byte_products.h"
#include "backends/cpu/simd/avx2_bytes.h"

namespace foveal::cpu {
namespace {

struct Avx2Integers : Avx2ByteVector<Avx2Integers> {};

}  // namespace

constinit const IntegerDecodeKernels kAvx2IntegerDecode = kByteDecode<Avx2Integers>;

}  // namespace foveal::cpu
