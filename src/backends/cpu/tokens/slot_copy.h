// Copying heads as they are into a paged KV cache of either layout.
#pragma once

#include "backends/cpu/kernels/interface.h"

namespace foveal::cpu {

/// Copies one head of some tokens into consecutive slots of a page, the first of which is at element `offset`. See
/// PagedCache::view.
void copy_to_slots(const Rows& tokens, const TensorView& cache, int64_t offset);

}  // namespace foveal::cpu
