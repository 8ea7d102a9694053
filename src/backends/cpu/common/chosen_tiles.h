// With chosen keys, how many queries make a query tile.
//
// A tile computes the union of its queries' keys. More queries fill the vectors and share the loading of a key, but
// each also computes the keys that only the others chose. So it depends on how alike they choose.
#pragma once

#include <vector>

#include "backends/cpu/isa/isa.h"
#include "backends/cpu/masks/block_list.h"
#include "problem/sequence.h"

namespace foveal::cpu {

struct ChosenTiles {
  int64_t rows = 0;     ///< In each query tile but the last. They are of whole queries, unless one query has too many.
  int64_t queries = 0;  ///< The most that a tile's rows belong to
  int64_t keys = 0;     ///< Roughly, in a tile's list

  explicit operator bool() const { return rows > 0; }
};

/// Judges by a sample of the sequence's lists. Neither the threads, the pass nor other sequences have a say, since the
/// choice decides the rounding.
ChosenTiles choose_tiles(const AttentionProblem& problem, const Sequence& sequence, const Isa& isa);

/// The bounds of up to so many ranges that cover `keys`, and that the queries of a KV head choose about equally often.
std::vector<int64_t> divide_chosen_keys(const AttentionProblem& problem, const Sequence& sequence, int64_t kv_head,
                                        Range keys, int64_t parts);

}  // namespace foveal::cpu
