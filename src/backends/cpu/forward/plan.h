// The forward's plan: a pure function from a problem to work tiles. A work tile is a query tile of one KV head, or in
// decode of a few, against one split of the keys.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/common/tiling.h"

namespace foveal::cpu {

/// Where a sequence's partial results lie: those of its own splits, and then those of the prefixes that it shares.
struct Partials {
  int64_t first, rows;
  int64_t parts;  ///< For each row. With just one, there are no partial results.

  int64_t index(int64_t kv_head, int64_t row, int64_t part) const {
    return first + (kv_head * rows + row) * parts + part;
  }
};

/// Only `query_tiles` and `heads_per_tile` depend on the number of threads, and they change no bit of a result.
///
/// With chosen keys, the keys of a plan and of its work tiles are places in each query tile's list. `end_key` is then
/// an estimate, and the last split runs on to the list's end.
struct ForwardSequence : SequencePlan {
  int heads_per_tile;  ///< KV heads in a work tile
  int64_t query_tiles;
  int64_t splits, split_keys;  ///< Split-KV: how many splits the keys make, and the keys in each
  int64_t first_work_tile;
  bool shares_blocks;  ///< Whether its query tiles may share RoundedBlocks
  Partials partials;
  /// For a shared prefix, in place of those: each member's, from the part of the prefix's first split on.
  std::vector<Partials> partials_of_members;

  /// The KV heads that go through the main loop together. The others of a work tile only share a list of chosen keys.
  int heads_at_once() const { return family_plan.single_panel ? heads_per_tile : 1; }
  bool writes_output() const { return partials.parts == 1; }

  /// The float32 accumulators run over at most a chunk of key blocks. Chunks are combined in double precision.
  static constexpr int64_t kChunkBlocks = 32;
  int64_t chunk_keys() const { return kChunkBlocks * block_keys; }
  int64_t chunk_end(int64_t key) const { return key + chunk_keys() - (key - first_key) % split_keys % chunk_keys(); }
};

struct WorkTile {
  const ForwardSequence* plan;
  int64_t kv_head, first_row;
  int kv_heads, rows;
  int64_t split;
  /// What any of the rows sees of the split. It starts an even number of keys into it, since bfloat16 goes in pairs.
  int64_t first_key, end_key;
  QueryBlocks blocks;
};

struct ForwardPlan {
  const AttentionProblem& problem;
  const Isa& isa;
  int lanes;
  int threads = 1;
  Tiles tiles{};    ///< The most rows in a query tile, and the most keys in a block
  double cost = 0;  ///< Roughly, in scores
  int64_t work_tiles = 0;
  Grain grain;
  int64_t partials = 0;         ///< Rows of partial results of split-KV
  int64_t max_panels = 0;       ///< In one work tile
  int64_t scratch_columns = 0;  ///< The most that a family asks for
  int64_t list_queries = 0;     ///< The most that share a list of chosen keys
  int packing_cost = 1;         ///< The highest of any sequence that does not share its blocks
  int setup_cost = 0;           ///< The highest of any family
  bool has_chunks = false;      ///< Whether any work tile has more than one
  std::vector<SharedPrefix> prefixes;
  std::vector<ForwardSequence>
      sequences;               ///< Those that have queries, and the prefixes, in the order of their work tiles
  std::vector<int64_t> order;  ///< If not empty, the queue takes the work tiles in this order.

  int panel_rows() const { return kPanelVectors * lanes; }
  bool split() const {
    return std::ranges::any_of(sequences, [](const ForwardSequence& each) { return each.splits > 1; });
  }
  WorkTile work_tile(int64_t index) const;
};

/// Throws std::invalid_argument if the forced tiles do not fit. The plan points into `lists`.
ForwardPlan plan_forward(const AttentionProblem& problem, const Isa& isa, int threads, std::optional<Tiles> forced,
                         const BlockLists& lists = {});

}  // namespace foveal::cpu
