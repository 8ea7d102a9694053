// What the plans of the forward and backward passes share.
//
// The queries of all the heads that share a KV head are packed together as rows: with `group` such heads, row r is
// query r / group of head r % group, unless a list gives them another order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/cache/shared_prefixes.h"
#include "backends/cpu/common/chosen_tiles.h"
#include "backends/cpu/families/family.h"
#include "backends/cpu/masks/block_lists.h"
#include "backends/cpu/threads/parallel.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "problem/problem.h"
#include "problem/sequence.h"

namespace foveal::cpu {

/// Loading and packing a key costs about as much as attending to it from this many rows.
constexpr int kKeyLoadCost = 8;
/// Multiply-adds, some ten microseconds' worth. A call with fewer stays on its thread.
constexpr double kMinParallelWork = 400'000;

/// Divides `total` into parts that are as equal as can be. They are multiples of `unit`, but for one at the end.
struct Partition {
  int64_t total, parts, unit;
  bool ragged_first = false;  ///< Whether that one is at the start instead

  /// The fewest parts that are no larger than `largest`, a multiple of the unit.
  static Partition at_most(int64_t total, int64_t largest, int64_t unit) {
    return {total, ceil_div(total, largest), unit};
  }

  int64_t start(int64_t part) const {
    const int64_t units = ceil_div(total, unit), missing = ragged_first ? units * unit - total : 0;
    return std::clamp<int64_t>(part * units / parts * unit - missing, 0, total);
  }
  int size(int64_t part) const { return static_cast<int>(start(part + 1) - start(part)); }
};

/// The keys that some rows may see.
struct Reach {
  Range keys;          ///< By position
  QueryBlocks blocks;  ///< By the mask
};

/// One sequence, its kernel family and its key blocks. The blocks lie on a grid from first_key on, whichever rows see
/// them, so the way that the rows are tiled changes no bit of the forward's results.
struct SequencePlan {
  Sequence sequence;
  int64_t rows;                ///< For each KV head
  int64_t first_key, end_key;  ///< What position leaves visible to any row; first_key <= end_key
  const Family* family;
  FamilyPlan family_plan;
  int block_keys;
  SequenceLists lists;
  const SharedPrefix* shared = nullptr;  ///< If set, the rows are those of its members, and `sequence` is the first.
  ChosenTiles chosen;                    ///< Set if the call has chosen keys

  bool gathered() const { return !lists.keys.empty(); }
  bool listed() const { return gathered() || shared != nullptr || chosen; }
  Workload workload() const { return {chosen ? chosen.rows : rows, gathered(), this, chosen.queries > 1}; }
  const KeyList& key_list(int64_t kv_head) const { return lists.keys[lists.keys.size() > 1 ? kv_head : 0]; }

  QueryRows rows_at(const AttentionProblem& problem, int64_t kv_head, int64_t first_row, int count) const {
    if (shared != nullptr) return {problem, shared->members.data(), shared->rows.data(), kv_head, first_row, count};
    return {problem, &sequence, gathered() ? key_list(kv_head).rows.data() : nullptr, kv_head, first_row, count};
  }

  /// Divides some rows into panels.
  Partition panels(const AttentionProblem& problem, Range some_rows, int panel_rows, int lanes) const;

  /// What some rows of a KV head may see. Their queries need not be consecutive.
  Reach reach_of(const AttentionProblem& problem, int64_t kv_head, Range some_rows) const;

  int64_t block_end(int64_t key) const { return key + block_keys - (chosen ? key : key - first_key) % block_keys; }
};

/// Fills in all but block_keys.
SequencePlan plan_sequence(const AttentionProblem& problem, const Sequence& sequence, const Isa& isa,
                           SequenceLists lists);

SequencePlan plan_prefix(const AttentionProblem& problem, const SharedPrefix& prefix, const Isa& isa);

/// A size of at most max_keys, or twice that with key lists, that makes the blocks nearly equal, since a last one of a
/// few keys costs nearly as much to set up as a whole one.
int even_block_keys(const SequencePlan& plan, int max_keys);

/// Throws std::invalid_argument if the kernels cannot take the sizes in FOVEAL_TILES.
void check_tiles(Tiles tiles, int lanes);

/// What a call's work tiles cost, in scores.
struct TileCosts {
  int64_t count;
  double total, largest;
};

Grain grain_for(const TileCosts& costs, int threads);

}  // namespace foveal::cpu
