// Reading a boolean mask for the block lists and the key lists.
#pragma once

#include <span>

#include "backends/cpu/kernels/interface.h"
#include "backends/cpu/masks/block_list.h"
#include "problem/problem.h"

namespace foveal::cpu {

/// Whether the block lists take in the call's mask tensor. With few queries or keys they would not repay their making,
/// and a floating mask is read too slowly. The kernels then skip what they can by themselves.
inline bool lists_mask_tensor(const AttentionProblem& problem) {
  return problem.mask && !problem.chosen && problem.mask.dtype == DType::boolean && problem.seq_q >= kCellSide &&
         problem.seq_k > kBlockSide;
}

/// The mask of one batch row and head.
struct MaskTensor {
  const Strided& mask;
  const Kernels& kernels;
  int64_t batch, head;

  /// For a mask of any dtype, or none.
  bool hides(int64_t query, int64_t key) const;

  /// Writes the bits of up to kCellSide queries, in rows that are `stride` words apart.
  void read(Range queries, Range keys, uint64_t* words, int64_t stride) const;

  /// Hides in some blocks what the tensor hides. The queries and the keys begin with the first block.
  void apply(Range queries, Range keys, std::span<Cells> blocks) const;
};

}  // namespace foveal::cpu
