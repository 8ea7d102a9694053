// Launches kernels/sequences.metal, which turns a problem's index tensors into a list of sequences on the device.
#pragma once

#include "backends/metal/common/binding.h"
#include "backends/metal/families/simdgroup/plan/tiles.h"

namespace foveal::metal::simdgroup {

/// Returns the list, and says in `params` how to look in it. A problem with no index tensor needs no list or launch.
runtime::Argument list_sequences(DeviceState& state, const AttentionProblem& problem, Shape shape,
                                 const Schedule& schedule, abi::AttentionParams& params);

}  // namespace foveal::metal::simdgroup
