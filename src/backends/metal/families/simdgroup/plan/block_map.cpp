#include "backends/metal/families/simdgroup/plan/block_map.h"

#include <algorithm>
#include <cstdlib>

#include "backends/metal/common/functions.h"
#include "base/numbers.h"

namespace foveal::metal::simdgroup {
namespace {

int64_t words_for(int64_t keys, const Schedule& schedule) {
  return ceil_div(keys + schedule.key_alignment - 1, int64_t{abi::kLanes} * schedule.block_rows);
}

/// Makes the map of a packed batch ragged, if it then fits whole.
bool make_ragged(MapPlan& plan, const abi::AttentionParams& params, const Schedule& schedule,
                 const TileLengths& lengths) {
  if (params.lookup != abi::kListedSequences) return false;
  int64_t words = 0;
  for (const auto& [tiles, keys] : lengths.runs) words += lengths.repeats * tiles * words_for(keys, schedule);
  const int64_t each = std::max<int64_t>(words / params.head_groups, 1);
  const int64_t copies = int64_t{plan.layout.head_groups} * plan.layout.members;
  if (each > kMapBytes / abi::kMapWordBytes / copies) return false;
  plan.layout.ragged_words = static_cast<uint32_t>(each);
  plan.words = each * copies;
  plan.whole = true;
  return true;
}

/// Gives every row the length of the longest.
void make_rectangular(MapPlan& plan, uint32_t batch, const abi::AttentionParams& params, const Schedule& schedule) {
  const int64_t room = std::max<int64_t>(kMapBytes / (plan.row_words() * abi::kMapWordBytes), 1);
  plan.rows = int64_t{plan.layout.batch} * plan.layout.head_groups * schedule.tiles_per_head;
  plan.whole = schedule.in_any_order || (plan.rows < schedule.tiles && plan.rows <= room);
  if (!plan.whole) {
    plan.layout.batch = batch;
    plan.layout.head_groups = params.head_groups;
    plan.rows = std::min(room, schedule.tiles);
  }
  plan.words = plan.rows * plan.row_words();
}

}  // namespace

const variant::Variant& mapped_functions(const AttentionProblem& problem) {
  static const variant::Variant kNone;
  return problem.variant != nullptr ? *problem.variant : kNone;
}

bool needs_mapping(const AttentionProblem& problem, const abi::AttentionParams& params) {
  return has_block_map(problem) || (!problem.chosen && mapped_functions(problem).fault && params.transposed == 0);
}

MapPlan plan_map(const variant::Variant& variant, const abi::AttentionParams& params, Shape shape,
                 const Schedule& schedule, const TileLengths& lengths) {
  // Faults are looked for only where the rows are queries, and not where the mask tensor hides the key.
  const bool reports = variant.fault && params.transposed == 0;
  const uint8_t inputs = variant.mask.inputs() | (reports ? variant.fault.inputs() : 0);
  const abi::Array& mask = params.mask;
  const bool by_head = (inputs & variant::kOnHead) != 0, heads_differ = by_head || mask.head_stride != 0;
  const bool batch_differs =
      (inputs & variant::kOnBatch) != 0 || params.lookup != abi::kUnlisted || mask.batch_stride != 0;
  const auto batch = static_cast<uint32_t>(schedule.tiles / schedule.tiles_per_head / params.head_groups);
  const int64_t words = std::max<int64_t>(words_for(lengths.longest(), schedule), 1);

  MapPlan plan = {.layout = {.batch = batch_differs ? batch : 1,
                             .head_groups = heads_differ ? params.head_groups : 1,
                             .members = heads_differ && params.transposed != 0 ? params.heads_per_kv : 1,
                             .words = static_cast<uint32_t>(words)}};
  if (!make_ragged(plan, params, schedule, lengths)) make_rectangular(plan, batch, params, schedule);

  const int64_t row_step = std::abs(mask.row_stride), column_step = std::abs(mask.column_stride);
  plan.lines_are_columns = row_step != 0 && (column_step == 0 || row_step < column_step);
  const bool rows_are_equal = row_step == 0 && (params.pack == 1 || mask.head_stride == 0);
  plan.lines_are_equal = !variant.bounds && (plan.lines_are_columns ? column_step == 0 : rows_are_equal);

  // Of finding a position's row and window, and of reading its entry of the mask
  const double index_cost = 64 + (mask.dtype == abi::kAbsent ? 0 : 4 * host::kByteCost);
  plan.bounded_heads = by_head ? static_cast<int>(std::min<int64_t>(params.pack, shape.rows())) : 1;
  if (params.lookup == abi::kSharedTiles) plan.bounded_heads = shape.rows();
  const int64_t positions =
      round_up(int64_t{shape.rows()}, int64_t{abi::kLanes}) * round_up(int64_t{shape.block_rows}, int64_t{abi::kLanes});
  plan.word_cost = double{abi::kLanes} * (plan.bounded_heads * cost_of(variant.bounds) +
                                          positions * (index_cost + cost_of(variant.mask) + cost_of(variant.fault)));
  return plan;
}

}  // namespace foveal::metal::simdgroup
