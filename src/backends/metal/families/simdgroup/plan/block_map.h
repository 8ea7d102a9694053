// The layout of the block map, which says what the call's masks leave of each block. This is a pure function.
#pragma once

#include "backends/metal/families/simdgroup/plan/launches.h"

namespace foveal::metal::simdgroup {

/// The most that a map takes, unless one tile needs more or the tiles come in any order.
constexpr int64_t kMapBytes = int64_t{1} << 26;

struct MapPlan {
  abi::BlockMap layout{};
  /// If tiles share rows, or if the map is ragged, it is filled once, for all of them. If not, or if it would be too
  /// large, each span of tiles fills it anew. Schedule::in_any_order allows only the former.
  bool whole = false;
  int64_t words = 0;                                        ///< Its size
  int64_t rows = 0;                                         ///< The tiles that it has room for, unless it is whole
  int bounded_heads = 1;                                    ///< See MapParams.
  bool lines_are_columns = false, lines_are_equal = false;  ///< Likewise
  double word_cost = 0;                                     ///< The most that filling one word takes

  int64_t row_words() const { return int64_t{layout.members} * layout.words; }
};

/// The call's functions, of which there may be none.
const variant::Variant& mapped_functions(const AttentionProblem& problem);

/// Whether these tiles need the map, or at least the search for the functions' faults that comes with it.
bool needs_mapping(const AttentionProblem& problem, const abi::AttentionParams& params);

/// `params` describes the tiles and the mask tensor.
MapPlan plan_map(const variant::Variant& variant, const abi::AttentionParams& params, Shape shape,
                 const Schedule& schedule, const TileLengths& lengths);

}  // namespace foveal::metal::simdgroup
