// The table of all the kernels, for one vector type.
#pragma once

#include "backends/cpu/kernels/backward/gradients.h"
#include "backends/cpu/kernels/cache_codes.h"
#include "backends/cpu/kernels/decode/attend.h"
#include "backends/cpu/kernels/functions/apply.h"
#include "backends/cpu/kernels/gathered/attend.h"
#include "backends/cpu/kernels/integer_rows.h"
#include "backends/cpu/kernels/mask_bits.h"
#include "backends/cpu/kernels/page_copy.h"
#include "backends/cpu/kernels/prefill/attend.h"
#include "backends/cpu/kernels/rotary.h"

namespace foveal::cpu {

template <class V>
constexpr Kernels kKernelsFor = {.lanes = V::kLanes,
                                 .prefill = Gradients<V>::added_to(Prefill<V>::kKernel),
                                 .decode = Decode<V>::kKernel,
                                 .gathered = Gathered<V>::kKernel,
                                 .read_rows = read_rows<V>,
                                 .write_rows = write_rows<V>,
                                 .copy_rows = copy_rows<V>,
                                 .all_finite = all_finite<V>,
                                 .normalize_rows = normalize_rows<V>,
                                 .rotate_rows = rotate_rows<V>,
                                 .functions = ApplyFunctions<V>::kKernels,
                                 .masks = MaskBits<V>::kKernels,
                                 .integers = IntegerRows<V>::kKernels,
                                 .encode = kEncodeKernels<V>};

}  // namespace foveal::cpu
