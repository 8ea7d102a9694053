#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/pages.h"
#include "backends/cuda/common/scores.h"
#include "backends/cuda/common/split_kv.h"
#include "backends/cuda/general/general.h"
#include "base/numbers.h"
#include "base/text.h"
#include "problem/layout.h"

namespace foveal::cuda::general {
namespace {

constexpr int kMaxChunkColumns = 256;

struct Shape {
  int warps, row_tiles, block;
  int stages = 1;

  int rows() const { return 16 * warps * row_tiles; }
};

/// The columns that a head is padded to a multiple of: 32 bytes for the products, and for their copies 16 of an fp8
/// cache or a group of an integer one.
int slice_of(const AttentionProblem& problem) {
  if (problem.has_integer_cache()) return gpu::kGroupColumns;
  return is_fp8(problem.key_format()) ? 16 : 32 / size_of(problem.dtype);
}

/// The macros of kernels/key_pages.cuh and common/kernels/tile.cuh.
void add_paged_defines(const AttentionProblem& problem, runtime::Defines& defines) {
  add_page_defines(problem, defines);
  const bool by_column = page_orders(problem).values == abi::kByColumn;
  defines.add("PAGED", 1).add("KEY_STEP", by_column ? kVectorBytes / size_of(problem.v.dtype) : 1);
}

/// Those of kernels/key_pages.cuh, for chosen keys that are not in a cache.
void add_row_defines(const AttentionProblem& problem, runtime::Defines& defines) {
  const auto order = [](const Strided& array, int64_t columns) {
    return rows_are_aligned(array, columns, kVectorBytes) ? abi::kByRow : abi::kByElement;
  };
  add_format_defines(problem, defines);
  defines.add("KEY_ORDER", order(problem.k, problem.dim))
      .add("VALUE_ORDER", order(problem.v, problem.dim_v))
      .add("KEY_GROUP", 0);
}

class Planner {
 public:
  Planner(const AttentionProblem& problem, const runtime::Limits& limits)
      : problem_(problem),
        limits_(limits),
        size_(size_of(problem.dtype)),
        dim_(round_up(static_cast<int>(problem.dim), slice_of(problem))),
        chunks_(ceil_div(static_cast<int>(problem.dim_v), kMaxChunkColumns)),
        columns_(round_up(ceil_div(static_cast<int>(problem.dim_v), chunks_), slice_of(problem))),
        pack_(heads_in_tile(problem)),
        short_rows_(has_many_short_rows(problem, limits) && mean_queries(problem) * pack_ <= 2 * kGroupRows) {}

  bool fits(Shape shape) const {
    // Queries that choose unrelated keys each multiply all the others' too, so more rows would cost more than they
    // save.
    if (problem_.chosen && (shape.row_tiles > 1 || shape.rows() > kGroupRows)) return false;
    return registers(shape) <= budget(shape) && shared_bytes(shape) + static_bytes(shape) <= limits_.group_memory;
  }

  Shape choose() const {
    // Two row tiles a warp halve the reads of shared memory, which otherwise bound the speed. The rest is for wide
    // heads, for few rows, and for GPUs with little shared memory.
    constexpr std::array<Shape, 14> kCandidates = {{{4, 2, 64},
                                                    {4, 2, 32},
                                                    {4, 2, 16},
                                                    {8, 1, 64},
                                                    {4, 1, 64},
                                                    {8, 1, 32},
                                                    {4, 1, 32},
                                                    {2, 1, 64},
                                                    {2, 1, 32},
                                                    {4, 1, 16},
                                                    {2, 1, 16},
                                                    {1, 1, 64},
                                                    {1, 1, 32},
                                                    {1, 1, 16}}};
    const Shape small = {power_of_two(mean_queries(problem_) * pack_, 4), 1, 16 * power_of_two(mean_keys(problem_), 4)};
    if (short_rows_ && fits(small)) return small;
    const int64_t rows = typical_rows(problem_, pack_);
    // One warp does all the arithmetic of so few rows, and short blocks let an SM hold more such warps.
    constexpr size_t kWantedResidents = 5;
    for (const int block : {64, 32, 16}) {
      const Shape shape = {1, 1, block};
      const bool enough = kWantedResidents * (shared_bytes(shape) + kReservedShared) <= limits_.processor_memory;
      if (rows <= shape.rows() && (enough || block == 16) && fits(shape)) return shape;
    }
    for (const Shape& shape : kCandidates) {
      // float32 spends three times as long on a key, which repays so short a block.
      if (shape.row_tiles == 2 && shape.block == 16 && size_ == 2) continue;
      if ((shape.rows() < 2 * rows || shape.warps <= 2) && fits(shape)) return shape;
    }
    throw std::runtime_error(concat("attention: no tiles fit in ", limits_.group_memory, " bytes of shared memory"));
  }

  Plan plan(Shape shape) const {
    static const runtime::Source source = embedded_source("backends/cuda/general/kernels/attention.cu");
    shape.stages = count_stages(shape);
    Plan plan{.source = &source,
              .defines = score_defines(problem_),
              .tile_rows = shape.rows(),
              .tile_keys = shape.block,
              .threads = 32 * shape.warps,
              .shared_bytes = shared_bytes(shape),
              .pack = pack_,
              .chunks = chunks_,
              .chunk_columns = columns_};
    plan.resident = residents(shape);
    split_keys(problem_, limits_, plan);
    if (problem_.chosen) {
      use_key_lists(problem_, plan);
      if (!problem_.paging) add_row_defines(problem_, plan.defines);
    } else if (has_mask_function(problem_) || dense_mask_repays(problem_, plan)) {
      use_block_mask(plan);
    }
    if (problem_.paging) add_paged_defines(problem_, plan.defines);
    plan.defines.add("DIM", dim_)
        .add("DIM_V", columns_)
        .add("WARPS", shape.warps)
        .add("RESIDENTS", short_rows_ ? std::max(plan.resident, 1) : 1)
        .add("ROW_TILES", shape.row_tiles)
        .add("BLOCK_M", shape.rows())
        .add("BLOCK_N", shape.block)
        .add("Q_IN_REGS", holds_queries(shape))
        .add("STAGES", shape.stages)
        .add("PADDED", dim_ != problem_.dim || columns_ * chunks_ != problem_.dim_v)
        .add("ALIGNED", inputs_are_aligned(problem_))
        .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
    return plan;
  }

 private:
  /// Of a thread's 255 registers, those that may hold scores, outputs and queries. A second row tile needs more for the
  /// rest.
  static int budget(Shape shape) { return shape.row_tiles == 1 ? 192 : 160; }

  /// The fewest runs of 16 that hold `count`, as a power of two up to `most`.
  static int power_of_two(int64_t count, int64_t most) {
    return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(ceil_div<int64_t>(count, 16), 1, most)));
  }

  int residents(Shape shape) const {
    return count_residents({.threads = 32 * shape.warps, .shared_bytes = shared_bytes(shape)}, limits_,
                           static_bytes(shape), most_registers(shape));
  }

  /// A second stage, where it costs the SM no CTA. Eight warps gain nothing by it.
  int count_stages(Shape shape) const {
    Shape deeper = shape;
    deeper.stages = 2;
    const bool streams = !problem_.paging && !problem_.chosen && !short_rows_ && inputs_are_aligned(problem_);
    return streams && shape.warps <= 4 && fits(deeper) && residents(deeper) == residents(shape) ? 2 : 1;
  }

  bool holds_queries(Shape shape) const {
    return size_ == 2 && !short_rows_ && registers(shape) + shape.row_tiles * dim_ / 4 <= 160;
  }

  /// Left alone, the compiler takes registers that short rows need for more CTAs.
  int most_registers(Shape shape) const {
    const int needed = registers(shape);
    return !short_rows_ || needed > 120 ? kMostRegisters : needed > 88 ? 168 : needed > 64 ? 128 : 96;
  }

  int registers(Shape shape) const {
    // float32 holds two more sets of scores: partial sums at first, and then both parts of the weights.
    const int scores = shape.block / 2, options = mask_registers(problem_, scores) + key_registers(problem_, scores) +
                                                  (problem_.presets.is_positional() ? 2 : 0) +
                                                  (problem_.dropout ? 4 : 0);
    const int functions = shape.row_tiles * shape.block > 16 ? function_registers(problem_, scores) : 0;
    constexpr int kPaging = 20;
    return (problem_.paging || problem_.chosen ? kPaging : 0) + functions +
           shape.row_tiles * (columns_ / 2 + (size_ == 4 ? 3 : 1) * scores + options);
  }

  /// See common/kernels/split_kv/stream_k.cuh.
  size_t static_bytes(Shape shape) const { return problem_.paging ? sizeof(uint32_t) * 32 * shape.warps : 0; }

  size_t shared_bytes(Shape shape) const {
    const size_t key = dim_ * size_ + 16, value = columns_ * size_ + 16;
    return shape.rows() * key + (key + value) * shape.stages * shape.block;
  }

  const AttentionProblem& problem_;
  const runtime::Limits& limits_;
  int size_, dim_, chunks_, columns_;
  int64_t pack_;
  bool short_rows_;
};

}  // namespace

Plan plan_forward(const Request& request) {
  const AttentionProblem& problem = request.problem;
  const std::optional<Tiles>& tiles = request.tiles;
  const Planner planner(problem, request.limits);
  if (!tiles) return planner.plan(planner.choose());
  for (const int row_tiles : {tiles->queries >= 128 ? 2 : 1, 1}) {
    const Shape shape = {tiles->queries / (16 * row_tiles), row_tiles, tiles->keys};
    if (shape.rows() == tiles->queries && shape.warps <= 8 && shape.block % 16 == 0 && planner.fits(shape)) {
      return planner.plan(shape);
    }
  }
  throw std::invalid_argument(concat("FOVEAL_TILES is ", tiles->queries, 'x', tiles->keys,
                                     ", but the general family needs multiples of 16 that fit its registers and shared "
                                     "memory at dim ",
                                     problem.dim, " and dim_v ", problem.dim_v));
}

}  // namespace foveal::cuda::general
