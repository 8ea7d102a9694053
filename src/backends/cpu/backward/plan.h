// The backward's plan: a pure function from a problem to work tiles.
//
// A work tile is a rectangle of one KV head's rows and keys. Most take the whole head. Where threads would be idle a
// head is divided, and the work tiles that then add to the same part of a gradient form a reduction. They add in the
// order of the queue, in place of atomic adds, so the result does not depend on timing.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/backward/row_gradients.h"
#include "backends/cpu/common/tiling.h"

namespace foveal::cpu {

/// The work tiles that add to the same rows of dQ, the same keys of dK and dV, the same part of the mask's gradient, or
/// the gradients of captured tensors.
struct Reduction {
  int64_t counters, floats;                    ///< The semaphores and the workspace that it needs if it has several,
  int64_t first_counter = 0, first_float = 0;  ///< and where those are.
  int64_t work_tiles = 0;
};

/// A work tile's place in the order of a reduction.
struct Ticket {
  int32_t reduction = -1;  ///< Negative if the work tile has the elements to itself
  int32_t place = 0;

  bool alone() const { return reduction < 0; }
};

struct BackwardSequence : SequencePlan {
  int64_t keys;  ///< Visible or not. Together the sequences cover every key once.
};

struct BackwardWorkTile {
  const BackwardSequence* plan;
  int64_t kv_head, first_row, end_row;
  int64_t first_key, end_key;  ///< Whole blocks of what the sequence sees
  Ticket dq_ticket, dkv_ticket, mask_ticket, captured_ticket;
  float cost;               ///< Roughly, in scores
  int32_t diagonal;         ///< Work tiles on one diagonal of a head's grid have neither rows nor keys in common.
  bool clears_hidden_keys;  ///< Set for one work tile of each head: it zeroes dK and dV of the keys that no row sees.

  bool alone() const {
    return dq_ticket.alone() && dkv_ticket.alone() && mask_ticket.alone() && captured_ticket.alone();
  }
};

struct BackwardPlan {
  const BackwardProblem& problem;
  int lanes;
  int threads = 1;
  Tiles tiles{};  ///< The most rows in a query tile, and the most keys in a block
  Grain grain;
  int64_t max_rows = 0;              ///< In one query tile
  int64_t max_query_tiles = 0;       ///< In one work tile
  int64_t max_dkv_keys = 0;          ///< Keys whose accumulators of dK and dV one work tile holds at once
  int64_t max_keys = 0;              ///< In one work tile
  int64_t list_queries = 0;          ///< The most that share a list of chosen keys
  int64_t max_mask_floats = 0;       ///< In one work tile's accumulator of the mask's gradient
  int64_t counters = 0, floats = 0;  ///< For all the reductions
  std::vector<BackwardSequence> sequences;
  std::vector<BackwardWorkTile> work_tiles;
  std::vector<Reduction> reductions;

  int panel_rows() const { return kPanelVectors * lanes; }
  bool split() const { return floats > 0; }
  bool accumulates_mask() const { return problem.grad_mask && !mask_shifts_rows(problem); }
  bool accumulates_captured() const { return problem.variant != nullptr && !problem.variant->differentiated.empty(); }

  /// Work tiles and query tiles start at multiples of this many rows.
  int64_t row_unit(const SequencePlan& sequence) const { return sequence.chosen ? sequence.chosen.rows : lanes; }
  Partition query_tiles(const BackwardWorkTile& work) const {
    const int64_t unit = row_unit(*work.plan);
    return Partition::at_most(work.end_row - work.first_row, work.plan->chosen ? unit : tiles.queries, unit);
  }
  /// Whether dK and dV of each block are complete before the next is begun, so that one block's accumulators suffice.
  bool streams_dkv(const BackwardWorkTile& work) const {
    return !problem.chosen && work.dkv_ticket.alone() && work.end_row - work.first_row <= tiles.queries;
  }

  /// A work tile accumulates the mask's gradient in this many rows, and its row r goes to r modulo that.
  int64_t mask_rows(const BackwardWorkTile& work) const;
  /// With room for a vector to start at the last key.
  static int64_t mask_stride(const BackwardWorkTile& work) { return work.end_key - work.first_key + kMaxLanes; }
};

/// Throws std::invalid_argument if the forced tiles do not fit. The plan points into `lists`.
BackwardPlan plan_backward(const BackwardProblem& problem, const Isa& isa, int threads, std::optional<Tiles> forced,
                           const BlockLists& lists = {});

}  // namespace foveal::cpu
