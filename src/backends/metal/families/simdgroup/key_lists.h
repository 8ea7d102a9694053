// Launches kernels/key_lists.metal, which lists the keys that each tile's queries have chosen.
#pragma once

#include "backends/metal/common/binding.h"
#include "backends/metal/families/simdgroup/plan/tiles.h"

namespace foveal::metal::simdgroup {

/// Returns the lists of all the tiles of queries that `params` describes, and gives it their layout.
runtime::Argument list_keys(DeviceState& state, const AttentionProblem& problem, Shape shape,
                            const runtime::Argument& sequences, abi::AttentionParams& params);

}  // namespace foveal::metal::simdgroup
