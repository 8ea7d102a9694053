// The layout of the key lists of a call with chosen keys. These are pure functions.
#pragma once

#include "backends/metal/families/simdgroup/plan/tiles.h"

namespace foveal::metal::simdgroup {

/// The most entries that a query may have. One threadgroup makes a list, and must end before the watchdog ends it.
constexpr int64_t kMostChosenEntries = int64_t{1} << 16;

struct ListPlan {
  abi::KeyLists layout{};
  int64_t lists = 0, lists_per_launch = 0;
  int threads = 0;       ///< That make one list
  double list_cost = 0;  ///< The most that this takes

  size_t bytes() const { return lists * layout.pitch * abi::kListWordBytes; }
  /// The hash tables of one launch.
  size_t table_bytes() const { return lists_per_launch * layout.pitch * abi::kSlotsPerEntry * abi::kListWordBytes; }
};

/// The most keys on the list of a tile with so many `rows`, where each query has `pack` of them.
int64_t most_listed_keys(const AttentionProblem& problem, int64_t pack, int rows);

/// `params` describes the tiles. Throws std::invalid_argument if a query has too many entries.
ListPlan plan_lists(const AttentionProblem& problem, const abi::AttentionParams& params, int rows, double budget);

}  // namespace foveal::metal::simdgroup
