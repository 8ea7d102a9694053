// The backward pass over chosen keys. Their forward pass is the grouped or the general family's.
#pragma once

#include "backends/cuda/common/family.h"

namespace foveal::cuda {

/// The only pass, with its family set. `forced` is FOVEAL_CUDA_FAMILY.
Pass plan_over_chosen_keys(const BackwardProblem& problem, const runtime::Limits& limits, std::string_view forced);

/// That pass has its products on wgmma in the first family, and on mma.sync in the second.
extern const Family kChosenHopperFamily, kChosenGeneralFamily;

/// A head's columns in the tiles of such a family, and in its sums.
inline int pad_columns(int64_t dim, bool wgmma) { return round_up(static_cast<int>(dim), wgmma ? 64 : 32); }

}  // namespace foveal::cuda
