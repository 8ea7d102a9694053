// A call's block lists and key lists, which are made before its plan. The same pass finds the faults of its functions.
// A call with chosen keys has neither: each query tile makes a list of its own.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/isa/isa.h"
#include "backends/cpu/masks/block_list.h"
#include "backends/cpu/masks/key_list.h"
#include "problem/sequence.h"

namespace foveal::cpu {

/// The call's functions, which may all be absent.
const variant::Variant& functions_of(const AttentionProblem& problem);

/// Whether each KV head needs a list of its own.
bool lists_differ_by_head(const AttentionProblem& problem);

/// What position leaves visible to any of some queries.
inline Range keys_by_position(const AttentionProblem& problem, const Sequence& sequence, Range queries) {
  return {sequence.first_key(problem, queries.begin), sequence.end_key(problem, queries.end - 1)};
}

/// The positions at which a list's mask is evaluated. Other sequences and heads may have the same mask.
struct ListScope {
  Sequence sequence;
  Range heads;
};

/// Each has no list, one for all the KV heads, or one for each.
struct SequenceLists {
  std::span<const BlockList> blocks;
  std::span<const KeyList> keys;
};

class BlockLists {
 public:
  /// Stands for a call without a mask.
  BlockLists() = default;
  /// Throws std::out_of_range if a function has a fault at a position that the call's other rules leave visible.
  BlockLists(const AttentionProblem& problem, const Isa& isa, int threads);

  /// The lists of the sequence with this index.
  SequenceLists of(int64_t sequence) const;

 private:
  std::vector<BlockList> lists_;
  std::vector<KeyList> key_lists_;
  std::vector<size_t> first_lists_;  // By sequence. Those that are alike share their lists.
  size_t lists_per_sequence_ = 1;
};

}  // namespace foveal::cpu
