#include <algorithm>
#include <span>
#include <stdexcept>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/hopper/hopper.h"
#include "base/numbers.h"
#include "base/text.h"

namespace foveal::cuda::hopper {
namespace {

struct Shape {
  int groups, block;
  bool paired = false;

  int rows() const { return paired ? 64 : 64 * groups; }
};

// A third group hides more of the exponentials, where the heads are narrow enough to leave it the registers.
constexpr std::array<Shape, 6> kKeyShapes = {
    {{3, 64}, {2, 64}, {2, 96, true}, {2, 64, true}, {2, 48, true}, {2, 32, true}}};
constexpr std::array<Shape, 7> kQueryShapes = {{{3, 64}, {2, 128}, {2, 96}, {2, 64}, {2, 48}, {2, 32}, {2, 16}}};

struct Buffers {
  int stages, staging;
  size_t bytes;
};

class Planner {
 public:
  Planner(const AttentionProblem& view, Side side)
      : view_(view),
        side_(side),
        dim_(round_up(static_cast<int>(view.dim), 16)),
        dim_v_(round_up(static_cast<int>(view.dim_v), 16)) {}

  int registers(Shape shape) const {
    const int scores = shape.block / 2;
    const int options = mask_registers(view_, scores) + (view_.presets.has_slope() ? scores : 0) +
                        (view_.presets.is_positional() ? 4 : 0) + (view_.dropout ? 4 : 0) +
                        (shape.block > 32 ? function_registers(view_, scores, side_ == Side::queries) : 0);
    const int deltas = view_.dropout ? scores / 2 : 0;
    return side_ == Side::queries ? dim_ / 2 + 2 * scores + 8 + options
           : shape.paired         ? std::max(dim_v_ / 2 + scores * 3 / 2 + options, dim_ / 2 + 2 * scores + deltas)
                                  : (dim_ + dim_v_) / 2 + 2 * scores + options + deltas;
  }

  bool fits_registers(Shape shape) const { return registers(shape) <= operand_registers(shape.groups); }

  bool can_add_dq(Shape shape) const { return !shape.paired && (dim_ <= 64 || ceil_div(dim_, 64) == shape.groups); }

  /// A pair is bound by the tensor cores, and dropout comes between dP and its delta.
  bool takes_addends(Shape shape) const {
    constexpr int kHalves = 4;  // the registers of a ColumnAdder
    return side_ == Side::keys && !shape.paired && scores_are_products(view_) && !view_.dropout &&
           registers(shape) + kHalves <= operand_registers(shape.groups);
  }

  /// See kernels/backward_layout.cuh.
  std::optional<Buffers> fit_buffers(Shape shape, bool adds_dq, size_t room) const {
    constexpr size_t kPanelRow = 128, kMessages = 256, kMostStages = 4;
    const size_t row = kPanelRow * (ceil_div(dim_, 64) + ceil_div(dim_v_, 64));
    const size_t statistics = side_ == Side::keys ? sizeof(float) * abi::kRowTileFloats / abi::kMmaRows : 0;
    const size_t addends = takes_addends(shape) ? abi::kRowTileAddendBytes / abi::kMmaRows : 0;
    const size_t stage = shape.block * (row + statistics + addends);
    const size_t handed = adds_dq ? 2 * kPanelRow * shape.rows() : shape.paired ? sizeof(float) * 64 * shape.block : 0;
    for (int staging = 2; staging >= (side_ == Side::keys ? 1 : 0); --staging) {
      const size_t fixed = shape.rows() * row + handed + kPanelRow * 64 * shape.groups * staging + kMessages;
      if (fixed + 2 * stage > room) continue;
      // A step of five products on two panels is long enough to load the next.
      const size_t stages = adds_dq && dim_ > 64 ? 2 : std::min(kMostStages, (room - fixed) / stage);
      return Buffers{static_cast<int>(stages), staging, fixed + stages * stage};
    }
    return std::nullopt;
  }

  Pass plan(Shape shape, bool adds_dq, Buffers buffers) const {
    static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/backward.cu");
    Pass pass{{.source = &source,
               .tile_rows = shape.rows(),
               .tile_keys = shape.block,
               .threads = 128 * (shape.groups + 1),
               .shared_bytes = buffers.bytes},
              side_,
              adds_dq};
    pass.takes_addends = takes_addends(shape);
    pass.defines = pass_defines(view_, pass);
    pass.defines.add("DIM", dim_)
        .add("DIM_V", dim_v_)
        .add("GROUPS", shape.groups)
        .add("ADDENDS", pass.takes_addends)
        .add("PAIRED", shape.paired)
        .add("PING_PONG", shape.groups == 2 && !shape.paired)
        .add("STAGES", buffers.stages)
        .add("STAGING", buffers.staging);
    return pass;
  }

 private:
  const AttentionProblem& view_;
  Side side_;
  int dim_, dim_v_;
};

/// Sums of dQ that outgrow L2 go to memory and back twice, which costs a query with few keys more than two products do.
bool sums_cost_more(const BackwardProblem& problem) {
  constexpr int64_t kCachedSums = int64_t{8} << 20, kFewKeys = 640;
  const bool triangle = (problem.window_left < kUnbounded) != (problem.window_right < kUnbounded);
  const int64_t keys = typical_keys(problem);
  return keys - (triangle ? std::min(keys, mean_queries(problem)) / 2 : 0) <= kFewKeys &&
         count_batch_heads(problem, 1) * problem.seq_q > kCachedSums / problem.dim;
}

/// Under a causal mask, the CTAs that run together are each at a different query, so L2 must hold all that they stream:
/// q, dO and the sums of dQ. That fits with one query head to a work tile, and not always with a whole group.
bool group_outgrows_l2(const BackwardProblem& problem, const runtime::Limits& limits, const Pass& pass) {
  constexpr int64_t kLeastRows = 1280;  // that repay adding a tile's dK and dV
  constexpr int64_t kCachedBytes = 60'000'000;
  const int64_t rows = std::min(typical_keys(problem), mean_queries(problem));
  const bool triangle = problem.window_right < kUnbounded && problem.window_left >= problem.seq_k;
  const int64_t work_tiles = count_batch_heads(problem, 1) * tiles_per_head(view_from(Side::keys, problem), pass);
  const int64_t bytes = int64_t{limits.processors} * pass.tile_rows * (6 * problem.dim + 2 * problem.dim_v) *
                        (problem.heads / problem.kv_heads);
  return triangle && !has_mask_function(problem) && rows >= kLeastRows &&
         work_tiles >= 2 * int64_t{limits.processors} && bytes > kCachedBytes;
}

/// A tile of two groups takes about 0.78 as long as one of three. That is better where three leave many rows idle, or
/// where a small call waits for one short tile.
bool prefers_two_groups(const BackwardProblem& problem, const AttentionProblem& view, const runtime::Limits& limits) {
  constexpr int64_t kShortTile = 1024;
  if (problem.packed()) return mean_queries(view) <= 2 * kGroupRows;
  const int64_t of_two = tiles_per_head(view, 1, 2 * kGroupRows), of_three = tiles_per_head(view, 1, 3 * kGroupRows);
  const bool small = count_batch_heads(view, 1) * of_two <= limits.processors && view.seq_k <= kShortTile;
  return small || 78 * of_two < 100 * of_three;
}

/// Launches kernels/backward_masks.cu, if that repays.
abi::StoredMasks store_masks(Call& call, const BackwardProblem& problem, const Pass& pass,
                             abi::HopperPassParams params) {
  params.stored = reserve_stored_masks(call, problem, pass, params.view, params.block_mask);
  if (params.stored.entries == nullptr) return {};
  static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/backward_masks.cu");
  launch_with_functions(call, problem, call.compile(source, pass.defines)->kernel("store_backward_masks"),
                        storing_launch(problem, pass, params.view, params.block_mask, params.stored), params);
  return params.stored;
}

}  // namespace

Pass plan_pass(const BackwardProblem& problem, const runtime::Limits& limits, Side side) {
  const bool may_add_dq = side == Side::keys && allows_one_pass(problem) && !sums_cost_more(problem);
  const AttentionProblem view = view_from(side, problem);
  const Planner planner(view, side);
  const int most_groups = prefers_two_groups(problem, view, limits) ? 2 : 3;
  for (const Shape& shape : side == Side::keys ? std::span<const Shape>(kKeyShapes) : kQueryShapes) {
    if (!planner.fits_registers(shape) || shape.groups > most_groups) continue;
    const bool adds_dq = may_add_dq && planner.can_add_dq(shape);
    if (const auto buffers = planner.fit_buffers(shape, adds_dq, limits.group_memory)) {
      Pass pass = planner.plan(shape, adds_dq, *buffers);
      pass.heads_apart = adds_dq && group_outgrows_l2(problem, limits, pass);
      pass.defines.add("HEADS_APART", pass.heads_apart);
      place_results(problem, limits, pass, can_map_for_stores);
      return pass;
    }
  }
  throw std::runtime_error(
      concat("attention_backward: no tiles fit in ", limits.group_memory, " bytes of shared memory"));
}

void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common) {
  const auto library = call.compile(*pass.source, pass.defines);
  abi::HopperPassParams params = {common};
  runtime::Launch launch = persistent_launch(call, pass, params.view, params.counter);
  launch.overlaps = may_overlap(pass);
  params.stored = store_masks(call, problem, pass, params);

  const bool by_keys = pass.side == Side::keys;
  const std::array results = {by_keys ? &problem.grad_k : &problem.grad_q, by_keys ? &problem.grad_v : nullptr};
  std::array<TensorMap, 6> maps{};  // Maps in kernels/backward_layout.cuh
  for (size_t i = 0; i < 2; ++i) {
    const int64_t columns = i == 0 ? problem.dim : problem.dim_v;
    maps.at(i) = make_tensor_map(*operands_of(pass.side, problem).at(i), columns, pass.tile_rows);
    maps.at(2 + i) = make_tensor_map(*operands_of(other(pass.side), problem).at(i), columns, pass.tile_keys);
    if (results.at(i) != nullptr && !pass.partial)
      maps.at(4 + i) = make_tensor_map(*results.at(i), columns, abi::kMmaRows);
  }
  launch_with_functions(call, problem, library->kernel("backward_pass"), launch, params, maps);
}

}  // namespace foveal::cuda::hopper
