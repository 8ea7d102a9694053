#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <stdexcept>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/hopper/hopper.h"
#include "base/numbers.h"
#include "base/text.h"

namespace foveal::cuda::hopper {
namespace {

constexpr int kMostGroups = 4;

struct Shape {
  int groups = 0, block = 0;
  bool q_in_registers = false;
  int q_stages = 1, o_slots = 0, stages = 0;
  size_t shared_bytes = 0;
  int64_t splits = 1;
};

/// Whether TMA stores the output. If not, it is stored from registers.
bool stages_output(const AttentionProblem& problem) { return can_map_for_stores(problem.out, problem.dim_v); }

/// The best use of registers and shared memory for these tiles, if they fit.
/// A short tile ends before the next one's queries can come from memory, unless it has `queries_ahead`.
std::optional<Shape> fit(const AttentionProblem& problem, const runtime::Limits& limits, Division division,
                         bool queries_ahead = false) {
  const auto [groups, block, splits] = division;
  // A loader that copies rows holds a block's addresses, in registers that four groups could not spare.
  if (copies_rows(problem) && (groups > 3 || block > (is_float8(problem.k.dtype) ? 128 : 64))) return std::nullopt;
  if (groups < 2 || groups > kMostGroups || block % 16 != 0 || block > 256) return std::nullopt;
  const int dim = round_up(static_cast<int>(problem.dim), 16), dim_v = round_up(static_cast<int>(problem.dim_v), 16);

  const int operand_limit = operand_registers(groups) - (copies_rows(problem) ? abi::kLentRegisters : 0);
  const int widening = problem.mask && size_of(problem.mask.dtype) == 2 ? 8 : 0;
  const int operands = dim_v / 2 + block / 2 + block / 4 + mask_registers(problem, block / 2) + widening +
                       (problem.presets.is_positional() ? 6 : 0) + (problem.dropout ? 6 : 0) +
                       (block > 32 ? function_registers(problem, block / 2) : 0);
  if (operands > operand_limit) return std::nullopt;
  Shape shape{groups, block, operands + dim / 4 <= operand_limit};
  shape.splits = splits;

  constexpr size_t kPanelRow = 128, kMostStages = 4;
  const size_t messages = problem.paging ? 2048 : 1024;
  const size_t q_row = ceil_div(dim, 64) * kPanelRow, v_row = ceil_div(dim_v, 64) * kPanelRow;
  const size_t stage = block * (q_row + v_row);
  const bool staged = stages_output(problem) && splits == 1;
  // Two stages keep the tensor cores fed, so spare buffers for Q and the output come before a third. With fp8, one more
  // is being widened, and one is on its way.
  const size_t least_stages = is_float8(problem.k.dtype) ? 4 : 2;
  for (shape.q_stages = shape.q_in_registers && !queries_ahead ? 1 : 2; shape.q_stages >= 1; --shape.q_stages) {
    for (const int slots : {groups, 1}) {
      shape.o_slots = staged ? slots : 0;
      const size_t fixed = 64 * (q_row * shape.q_stages * groups + v_row * shape.o_slots) + messages;
      if (fixed + least_stages * stage > limits.group_memory) continue;
      shape.stages = static_cast<int>(std::min(kMostStages, (limits.group_memory - fixed) / stage));
      shape.shared_bytes = fixed + shape.stages * stage;
      return shape;
    }
  }
  return std::nullopt;
}

// More groups give each longer for its softmax, which matters more than longer blocks do.
constexpr std::array<std::array<int, 2>, 8> kCandidates = {
    {{4, 64}, {3, 96}, {3, 64}, {2, 128}, {2, 96}, {2, 64}, {2, 48}, {2, 32}}};

/// The best for a large call.
Shape choose_usual(const AttentionProblem& problem, const runtime::Limits& limits, int most_groups) {
  // A tile that straddles the rows or columns of a table of blocks has to take the blocks of both.
  for (const Tiles cell : {mask_table_cell(problem), Tiles{}}) {
    for (const auto& [groups, block] : kCandidates) {
      if (groups > most_groups || cell.queries % (kGroupRows * groups) != 0 || cell.keys % block != 0) continue;
      if (const auto shape = fit(problem, limits, {groups, block})) return *shape;
    }
  }
  throw std::runtime_error(concat("attention: no tiles fit in ", limits.group_memory, " bytes of shared memory"));
}

/// A call with few or ragged tiles may be faster in smaller ones, or with its keys split. Each choice is a kernel to
/// compile, so there are few, and one must gain clearly.
Shape choose(const AttentionProblem& problem, const runtime::Limits& limits) {
  constexpr double kClearGain = 0.97;
  constexpr int64_t kMostWaves = 4, kLeastKeys = 512;
  Shape best = choose_usual(problem, limits, kMostGroups);
  if (problem.paging || has_mask_function(problem)) return best;
  const Shape three = choose_usual(problem, limits, 3), two = choose_usual(problem, limits, 2);
  if (problem.packed()) {
    if (mean_queries(problem) > 2 * kGroupRows || mean_keys(problem) > kShortKeys) return best;
    return fit(problem, limits, {2, std::min(two.block, 64)}, /*queries_ahead=*/true).value_or(best);
  }
  // Further groups would have no rows.
  const bool two_suffice = problem.seq_q <= 2 * kGroupRows;
  double least = two_suffice ? std::numeric_limits<double>::infinity()
                             : estimate_forward(problem, limits, {best.groups, best.block});
  const auto consider = [&](Division division) {
    const double time = estimate_forward(problem, limits, division);
    if (time >= kClearGain * least) return;
    best = fit(problem, limits, division, /*queries_ahead=*/division.groups == 2).value_or(best);
    least = time;
  };
  if (!two_suffice) consider({three.groups, three.block});
  consider({2, std::min(two.block, 64)});
  if (problem.seq_k <= 96) consider({2, std::min(two.block, 96)});
  if (problem.seq_q > kGroupRows) consider({2, two.block});

  const int64_t tiles = count_batch_heads(problem, 1) * tiles_per_head(problem, 1, 2 * kGroupRows);
  const int64_t most_splits = may_split(problem) && tiles > 0 ? typical_keys(problem) / kLeastKeys : 0;
  for (int64_t waves = 1; waves <= kMostWaves && most_splits > 1; ++waves) {
    const int64_t splits = std::min(waves * limits.processors / tiles, most_splits);
    if (splits > 1) consider({2, two.block, splits});
  }
  return best;
}

/// See UNIT_ROWS in common/kernels/tile.cuh.
int tile_unit(const AttentionProblem& problem, int tile_rows) {
  return mask_table_cell(problem).queries != 0 ? tile_rows : kGroupRows;
}

/// The keys in one TMA box, which cannot cross a page. A tile's first key is a multiple of it, with TMA or without.
int box_rows(const AttentionProblem& problem, int block) {
  return problem.paging ? 1 << std::countr_zero(static_cast<uint64_t>(problem.paging->page | block)) : block;
}

/// The parameters of kernels/combine.cu, with room for the partial results.
abi::SplitKvParams prepare_combine(Call& call, const AttentionProblem& problem, const Plan& plan) {
  abi::SplitKvParams params = {make_params(call, problem, plan, ceil_div(problem.seq_q, int64_t{kGroupRows})), 1,
                               static_cast<abi::u32>(plan.splits)};
  params.tail = 1;
  params.partials = allocate_partials(call, plan, count_tiles(params) * kGroupRows * plan.splits);
  return params;
}

}  // namespace

bool may_split(const AttentionProblem& problem) {
  const bool has_block_mask = has_mask_function(problem) || dense_mask_repays(problem, {.tile_keys = 32});
  return !problem.packed() && !problem.paging && !has_block_mask &&
         (problem.variant == nullptr || !problem.variant->fault);
}

Plan plan_forward(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/attention.cu");
  const AttentionProblem& problem = request.problem;
  const runtime::Limits& limits = request.limits;
  const std::optional<Tiles>& tiles = request.tiles;
  std::optional<Shape> shape;
  if (!tiles) {
    shape = choose(problem, limits);
  } else if (tiles->queries % 64 == 0) {
    shape = fit(problem, limits, {tiles->queries / 64, tiles->keys});
  }
  if (!shape) {
    throw std::invalid_argument(concat("FOVEAL_TILES is ", tiles->queries, 'x', tiles->keys,
                                       ", but the hopper family needs 128, 192 or 256 queries and a multiple of 16 "
                                       "keys that fit its registers and shared memory at dim ",
                                       problem.dim, " and dim_v ", problem.dim_v));
  }
  Plan plan{.source = &source,
            .defines = score_defines(problem),
            .tile_rows = 64 * shape->groups,
            .tile_keys = shape->block,
            .threads = 128 * (shape->groups + 1),
            .shared_bytes = shape->shared_bytes,
            .chunk_columns = round_up(static_cast<int>(problem.dim_v), 16),
            .splits = shape->splits};
  plan.rows_to_gather = copies_rows(problem) ? 1024 : 0;
  plan.block_mask = has_mask_function(problem) || dense_mask_repays(problem, plan);
  if (problem.paging) plan.defines.add("PAGED", 1).add("KEY_STEP", box_rows(problem, shape->block));
  plan.defines.add("STORED", static_cast<int>(problem.k.dtype))
      .add("COPIES_ROWS", copies_rows(problem))
      .add("PADDED", copies_rows(problem) && (problem.dim % 64 != 0 || problem.dim_v % 64 != 0))
      .add("DIM", round_up(static_cast<int>(problem.dim), 16))
      .add("DIM_V", round_up(static_cast<int>(problem.dim_v), 16))
      .add("GROUPS", shape->groups)
      .add("BLOCK_N", shape->block)
      .add("TILE_UNIT", tile_unit(problem, plan.tile_rows))
      .add("SPLITS_KEYS", plan.splits > 1)
      .add("STAGES", shape->stages)
      .add("Q_STAGES", shape->q_stages)
      .add("Q_IN_REGS", shape->q_in_registers)
      .add("O_SLOTS", shape->o_slots)
      .add("SHARED_BYTES", static_cast<int>(shape->shared_bytes));
  return plan;
}

void launch_forward(Call& call, const AttentionProblem& problem, const Plan& plan) {
  abi::HopperParams params = {make_params(call, problem, plan)};
  const auto library = call.compile(*plan.source, plan.defines);
  // TMA cannot check a page's number, so the table is checked while the tiles are listed.
  list_packed_tiles(call, problem, plan, params, /*checks_table=*/problem.paging.has_value());
  const int key_rows = box_rows(problem, plan.tile_keys);
  const TensorMap q = make_tensor_map(problem.q, problem.dim, kGroupRows);
  const TensorMap k = copies_rows(problem) ? TensorMap{} : make_tensor_map(problem.k, problem.dim, key_rows);
  const TensorMap v = copies_rows(problem) ? TensorMap{} : make_tensor_map(problem.v, problem.dim_v, key_rows);
  const TensorMap out = stages_output(problem) ? make_tensor_map(problem.out, problem.dim_v, kGroupRows) : TensorMap{};
  runtime::Launch launch = persistent_launch(call, plan, params, params.counter);
  params.block_mask =
      build_block_mask(call, problem, plan, params, Reader::forward, tile_unit(problem, plan.tile_rows));
  params.schedule = make_schedule(call, problem, plan, params, launch.groups.x);
  launch.overlaps = params.block_mask.entries != nullptr;
  const abi::SplitKvParams combining = plan.splits > 1 ? prepare_combine(call, problem, plan) : abi::SplitKvParams{};
  params.splits = combining.splits;
  params.partials = combining.partials;
  launch_with_functions(call, problem, library->kernel("attention"), launch, params, q, k, v, out);
  if (plan.splits == 1) return;
  static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/combine.cu");
  combine_splits(call, problem, *call.compile(source, plan.defines), combining,
                 std::min<int64_t>(problem.seq_q, kGroupRows));
}

}  // namespace foveal::cuda::hopper
