#include <algorithm>
#include <span>
#include <stdexcept>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/general/general.h"
#include "backends/cuda/general/kernels/params.h"
#include "base/numbers.h"
#include "base/text.h"
#include "problem/layout.h"

namespace foveal::cuda::general {
namespace {

/// The most columns of results that a row tile can sum in registers.
constexpr int kMaxColumns = 256;

struct Shape {
  int warps, row_tiles, block;
  int stages = 1;
  bool own_in_shared = true, adds_dq = false;
  bool paired = false;  ///< Then `warps` counts pairs. See kernels/backward_paired.cu.
  bool all_keys = false;

  int rows() const { return 16 * warps * row_tiles; }
};

// Two row tiles a warp halve the reads of shared memory, which otherwise bound the speed.
constexpr std::array<Shape, 8> kPassShapes = {
    {{4, 2, 32}, {8, 1, 64}, {8, 1, 32}, {4, 1, 64}, {4, 1, 32}, {8, 1, 16}, {4, 1, 16}, {2, 1, 16}}};
constexpr std::array<Shape, 10> kAllKeyShapes = {{{1, 1, 16},
                                                  {2, 1, 32},
                                                  {2, 2, 32},
                                                  {4, 1, 32},
                                                  {5, 1, 32},
                                                  {3, 2, 32},
                                                  {4, 2, 32},
                                                  {8, 1, 32},
                                                  {8, 1, 16},
                                                  {8, 2, 32}}};
constexpr std::array<std::array<int, 2>, 4> kPairedShapes = {{{2, 64}, {2, 32}, {1, 64}, {1, 32}}};  // row tiles, block
constexpr std::array<Shape, 3> kMaskShapes = {{{4, 1, 64}, {4, 1, 32}, {4, 1, 16}}};

enum class Kernel : uint8_t { backward_pass, mask_gradient };

class Planner {
 public:
  Planner(const BackwardProblem& problem, const runtime::Limits& limits, Side side, Kernel kernel)
      : problem_(problem), view_(view_from(side, problem)), limits_(limits), side_(side), kernel_(kernel) {
    const int slice = 32 / size_;
    width_ = dim_ = round_up(static_cast<int>(problem.dim), slice);
    width_v_ = dim_v_ = round_up(static_cast<int>(problem.dim_v), slice);
    if (kernel == Kernel::mask_gradient) return;
    for (;; ++chunks_) {
      width_ = round_up(dim_, slice * chunks_);
      if (side == Side::keys) width_v_ = round_up(dim_v_, slice * chunks_);
      columns_ = (width_ + (side == Side::keys ? width_v_ : 0)) / chunks_;
      if (columns_ <= kMaxColumns) return;
    }
  }

  Pass choose(std::span<const Shape> shapes, int most_stages, bool may_add_dq) const {
    for (const bool own_in_shared : {true, false}) {
      for (Shape shape : shapes) {
        if (!fits_registers(shape) || (shape.rows() > 64 && view_.seq_q <= 64)) continue;
        shape.own_in_shared = own_in_shared;
        shape.adds_dq = may_add_dq && own_in_shared && size_ == 2 && chunks_ == 1;
        for (shape.stages = most_stages; shape.stages >= 1; --shape.stages) {
          if (shared_bytes(shape) <= limits_.group_memory) return plan(shape);
        }
      }
    }
    throw std::runtime_error(
        concat("attention_backward: no tiles fit in ", limits_.group_memory, " bytes of shared memory"));
  }

  /// For kernels/backward_paired.cu, if it is the faster and fits.
  std::optional<Pass> choose_paired() const {
    if (size_ != 2 || dim_ + dim_v_ <= kMaxColumns / 2) return std::nullopt;
    Planner whole = *this;
    whole.width_ = dim_;
    whole.width_v_ = dim_v_;
    whole.chunks_ = 1;
    whole.columns_ = std::max(dim_, dim_v_);
    for (const auto& [row_tiles, block] : kPairedShapes) {
      const Shape shape = {
          .warps = 4, .row_tiles = row_tiles, .block = block, .stages = 2, .adds_dq = true, .paired = true};
      // With one row tile it gains only by doing without chunks.
      if (row_tiles == 1 ? chunks_ == 1 : view_.seq_q <= 64) continue;
      if (whole.columns_ <= kMaxColumns && whole.fits_registers(shape) &&
          whole.shared_bytes(shape) <= limits_.group_memory) {
        return whole.plan(shape);
      }
    }
    return std::nullopt;
  }

  /// With a tile that has all the keys, if there is one.
  std::optional<Pass> choose_all_keys() const {
    if (!allows_all_keys(problem_) || !can_store_pairs(problem_.grad_q, problem_.dim)) return std::nullopt;
    // A small call gains little from a tile of its own size, and would have one more kernel to compile.
    const int64_t keys = has_many_tiles(problem_, limits_) ? problem_.seq_k : std::max(problem_.seq_k, kShortKeys);
    for (Shape shape : kAllKeyShapes) {
      shape.stages = 2;
      shape.adds_dq = shape.all_keys = true;
      if (shape.rows() >= keys && fits_registers(shape) && shared_bytes(shape) <= limits_.group_memory)
        return plan(shape);
    }
    return std::nullopt;
  }

 private:
  int registers(Shape shape) const {
    // float32 holds two more sets of scores: partial sums at first, and then both parts of an operand.
    const int scores = shape.block / 2, sums = kernel_ == Kernel::mask_gradient ? scores : columns_ / 2;
    const int options = mask_registers(view_, scores) + (view_.presets.has_slope() ? scores : 0) +
                        (view_.presets.is_positional() ? 2 : 0) + (view_.dropout ? 4 : 0) +
                        (shape.block > 16 ? function_registers(view_, scores, side_ == Side::queries) : 0);
    return shape.row_tiles * (sums + (size_ == 4 ? 4 : shape.paired ? 1 : 2) * scores + options);
  }

  bool fits_registers(Shape shape) const {
    // On sm_100 the rest of a pass over keys takes more registers, and the largest tiles would spill.
    return registers(shape) <= (limits_.architecture / 10 == 10 && side_ == Side::keys ? 172 : 192);
  }

  size_t shared_bytes(Shape shape) const {
    const auto pitch = [&](size_t columns) { return columns * size_ + 16; };
    const size_t own = shape.own_in_shared ? shape.rows() * (pitch(dim_) + pitch(dim_v_)) : 0;
    const size_t operands = own + (pitch(width_) + pitch(width_v_)) * shape.stages * shape.block;
    // A paired pass has one stage of dO, and P in float32.
    if (shape.paired) return operands - shape.block * pitch(width_v_) + sizeof(float) * shape.rows() * shape.block;
    if (kernel_ == Kernel::mask_gradient) return std::max(operands, sizeof(float) * shape.rows() * (shape.block + 1));
    const size_t statistics = shape.block * (pitch(dim_v_) + sizeof(float) * abi::kRowTileFloats / abi::kMmaRows);
    return operands + (shape.adds_dq ? shape.rows() * pitch(shape.block) : 0) + (shape.all_keys ? statistics : 0);
  }

  Pass plan(Shape shape) const {
    Pass pass{{.tile_rows = shape.rows(),
               .tile_keys = shape.block,
               .threads = (shape.paired ? 64 : 32) * shape.warps,
               .shared_bytes = shared_bytes(shape),
               .chunks = chunks_},
              side_,
              shape.adds_dq,
              shape.all_keys,
              shape.paired};
    constexpr int kOtherRegisters = 64;
    pass.resident =
        count_residents(pass, limits_, 0, shape.all_keys ? registers(shape) + kOtherRegisters : kMostRegisters);
    pass.defines = pass_defines(view_, pass);
    pass.defines.add("DIM", dim_)
        .add("DIM_V", dim_v_)
        .add("WIDTH", width_)
        .add("WIDTH_V", width_v_)
        .add("CHUNKS", chunks_)
        .add("WARPS", shape.warps)
        .add("ROW_TILES", shape.row_tiles)
        .add("STAGES", shape.stages)
        .add("RESIDENTS", shape.all_keys ? pass.resident : 1)
        .add("ALL_KEYS", shape.all_keys)
        .add("PADDED", width_ != problem_.dim || width_v_ != problem_.dim_v)
        .add("OWN_IN_SHARED", shape.own_in_shared)
        .add("ALIGNED", inputs_are_aligned(problem_) && rows_are_aligned(problem_.grad_out, problem_.dim_v, 16) &&
                            (!shape.all_keys || rows_are_aligned(problem_.out, problem_.dim_v, 16)));
    return pass;
  }

  const BackwardProblem& problem_;
  AttentionProblem view_;
  const runtime::Limits& limits_;
  Side side_;
  Kernel kernel_;
  int size_ = size_of(problem_.dtype);
  int dim_ = 0, dim_v_ = 0, width_ = 0, width_v_ = 0, chunks_ = 1, columns_ = 0;
};

/// The sizes of the four axes in MaskGradientParams, and whether each is summed.
struct MaskAxes {
  std::array<int64_t, 4> sizes;
  std::array<bool, 4> summed;

  MaskAxes(const BackwardProblem& problem, const Pass& pass);
  int64_t product(bool of_summed) const;
};

MaskAxes::MaskAxes(const BackwardProblem& problem, const Pass& pass)
    : sizes{problem.batch, problem.heads, ceil_div(problem.seq_q, pass.tile_rows),
            ceil_div(problem.seq_k, pass.tile_keys)},
      summed{problem.grad_mask.batch_stride == 0, problem.grad_mask.head_stride == 0, problem.grad_mask.row_stride == 0,
             problem.grad_mask.column_stride == 0} {}

int64_t MaskAxes::product(bool of_summed) const {
  int64_t product = 1;
  for (size_t axis = 0; axis < sizes.size(); ++axis) product *= summed.at(axis) == of_summed ? sizes.at(axis) : 1;
  return product;
}

}  // namespace

Pass plan_pass(const BackwardProblem& problem, const runtime::Limits& limits, Side side) {
  static const runtime::Source source = embedded_source("backends/cuda/general/kernels/backward.cu");
  const bool may_add_dq = side == Side::keys && allows_one_pass(problem);
  static const runtime::Source paired_source = embedded_source("backends/cuda/general/kernels/backward_paired.cu");
  const Planner planner(problem, limits, side, Kernel::backward_pass);
  // With all the keys in a tile, dQ is summed in a fixed order, so that serves a deterministic call too.
  std::optional<Pass> best = side == Side::keys ? planner.choose_all_keys() : std::nullopt;
  if (!best && may_add_dq) best = planner.choose_paired();
  Pass pass = best ? *best : planner.choose(kPassShapes, 2, may_add_dq);
  pass.source = pass.paired ? &paired_source : &source;
  place_results(problem, limits, pass, can_store_pairs);
  return pass;
}

void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& params) {
  const uint64_t work_tiles = count_tiles(params.view) * pass.chunks;
  runtime::Launch launch = launch_of(pass, {work_tiles, params.splits});
  launch.overlaps = may_overlap(pass);
  if (pass.paired) launch.group_size = {launch.group_size.x / 2, 2};
  launch_with_functions(call, problem, call.compile(*pass.source, pass.defines)->kernel("backward_pass"), launch,
                        params);
}

Pass plan_mask_gradient(const BackwardProblem& problem, const runtime::Limits& limits, Side side) {
  static const runtime::Source source = embedded_source("backends/cuda/general/kernels/mask_gradient.cu");
  Pass pass = Planner(problem, limits, side, Kernel::mask_gradient).choose(kMaskShapes, 1, false);
  pass.source = &source;
  if (has_mask_function(problem) || dense_mask_repays(problem, pass)) use_block_mask(pass);
  const MaskAxes axes(problem, pass);
  const int64_t places = int64_t{limits.processors} * pass.resident * 2;
  pass.splits = std::clamp<int64_t>(places / axes.product(false), 1, axes.product(true));
  pass.partial = pass.splits > 1;
  return pass;
}

void launch_mask_gradient(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common) {
  const MaskAxes axes(problem, pass);
  abi::MaskGradientParams params = {.pass = common, .terms = static_cast<abi::u64>(axes.product(true))};
  params.pass.view.tail = 1;  // The kernel numbers tiles head by head.
  params.pass.block_mask =
      build_block_mask(call, problem, pass, params.pass.view, Reader::pass_over_queries, pass.tile_rows);
  std::copy(axes.sizes.begin(), axes.sizes.end(), params.sizes);
  std::copy(axes.summed.begin(), axes.summed.end(), params.summed);
  const runtime::Extent grid = {static_cast<uint64_t>(axes.product(false)), common.splits};
  launch_with_functions(call, problem, call.compile(*pass.source, pass.defines)->kernel("mask_gradient"),
                        launch_of(pass, grid), params);
}

}  // namespace foveal::cuda::general
