#include "backends/metal/families/simdgroup/plan/forward.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "backends/metal/common/binding.h"
#include "backends/metal/common/functions.h"
#include "base/numbers.h"
#include "base/text.h"
#include "problem/layout.h"

namespace foveal::metal::simdgroup {
namespace {

/// A head is cut into slices of up to 128 columns, but into more than four only if the registers demand it.
constexpr int kSliceColumns = 128, kMostSlices = 4;
/// The SIMD groups of a usual threadgroup, which load a block together.
constexpr int kSimdGroups = 4;

/// An integer cache's columns are rotated in groups, which must not straddle head slices.
int slab_step(const AttentionProblem& problem) { return problem.has_integer_cache() ? gpu::kGroupColumns / kSlab : 1; }

/// A lane's registers for the larger of a block of keys and one of values.
int fetched_floats(const AttentionProblem& problem, Shape shape) {
  if (!problem.has_integer_cache())
    return std::max(shape.fetched(problem.dim, 2), shape.fetched(problem.dim_v, 1)) * size_of(problem.dtype);
  const auto codes_and_scales = [&](Format format, int64_t dim) {
    const int groups = 4 * shape.quads(dim) / gpu::kGroupColumns;
    return ceil_div(shape.block_rows * groups, shape.threads()) *
           (gpu::group_code_bytes(static_cast<int>(format)) / 4 + 1);
  };
  return std::max(codes_and_scales(problem.key_format(), problem.dim),
                  codes_and_scales(problem.value_format(), problem.dim_v));
}

Footprint footprint_of(const AttentionProblem& problem, Shape shape) {
  const DType operand = operand_dtype(problem);
  // A quad takes as many registers as an element takes bytes.
  const int row = shape.slabs(problem.dim) * size_of(operand) + shape.block_rows / 4 + 4 * shape.slabs(problem.dim_v);
  return {block_memory(problem, shape, operand), shape.own_row_tiles * row + fetched_floats(problem, shape)};
}

int least_slices(const AttentionProblem& problem) {
  return std::min(ceil_div(static_cast<int>(std::max(problem.dim, problem.dim_v)), kSliceColumns), kMostSlices);
}

/// The rows that a tile should have room for. A wide head has its slices in any tile, so there a tile that is too large
/// costs little, and one that is too small reads the keys again.
int64_t wanted_rows(const AttentionProblem& problem) {
  const int64_t pack = packed_heads(problem);
  if (!is_pass_of_few_queries(problem) || least_slices(problem) < kMostSlices) return typical_rows(problem, pack);
  const bool one_each = problem.seq_q == problem.batch && !problem.deterministic;
  return one_each ? pack : pack * problem.most_queries;
}

Shape forced_shape(const AttentionProblem& problem, Tiles tiles, const runtime::Limits& limits) {
  const Shape shape = {tiles.queries / 8, least_slices(problem), tiles.keys, 1, slab_step(problem)};
  if (problem.paging && tiles.keys > abi::kLanes) {
    throw std::invalid_argument(
        concat("FOVEAL_TILES has ", tiles.keys, " keys, but for a paged cache Metal takes up to ", int{abi::kLanes}));
  }
  if (problem.chosen && std::max(tiles.queries, tiles.keys) > abi::kLanes) {
    throw std::invalid_argument(concat("FOVEAL_TILES is ", tiles.queries, 'x', tiles.keys,
                                       ", but with indices Metal takes up to ", int{abi::kLanes}, " of each"));
  }
  if (tiles.queries % 8 == 0 && tiles.keys % 8 == 0 && fits(shape, footprint_of(problem, shape), limits)) return shape;
  throw std::invalid_argument(concat("FOVEAL_TILES is ", tiles.queries, 'x', tiles.keys,
                                     ", but Metal needs multiples of 8 that fit its registers, ", limits.max_threads,
                                     " threads and ", limits.group_memory, " bytes of threadgroup memory at dim ",
                                     problem.dim, " and dim_v ", problem.dim_v));
}

/// Whether the offsets within one head of a page fit 32 bits.
bool has_compact_pages(const Strided& cache, const CacheForm& form, int64_t page, int64_t columns) {
  const auto reach = [](int64_t stride, int64_t size) { return std::abs(1.0 * stride * (size - 1)); };
  return reach(cache.row_stride, page) + reach(cache.column_stride, form.group) +
             reach(form.group_stride, columns / form.group) <
         std::numeric_limits<int32_t>::max();
}

bool loads_by_row(const Strided& cache, const CacheForm& form, int64_t page, int64_t columns) {
  return (form.integers || (columns % 4 == 0 && has_pieces_of_rows(cache, form, columns, 4))) &&
         has_compact_pages(cache, form, page, columns);
}

abi::LoadOrder value_order(const AttentionProblem& problem, const Paging& paging) {
  if (loads_by_row(problem.v, paging.v, paging.page, problem.dim_v)) return abi::kByRow;
  // Four chosen keys need not be neighbours.
  const bool by_column = !problem.chosen && has_pieces_of_columns(problem.v, paging.v, paging.page, 4) &&
                         has_compact_pages(problem.v, paging.v, paging.page, problem.dim_v);
  return by_column ? abi::kByColumn : abi::kByElement;
}

void add_page_defines(const AttentionProblem& problem, const Paging& paging, runtime::Defines& defines) {
  if (problem.has_integer_cache()) {
    defines.add("KEY_FORMAT", static_cast<int>(problem.key_format()))
        .add("VALUE_FORMAT", static_cast<int>(problem.value_format()));
  }
  const DType stored = problem.k.dtype;
  defines.add("FP8_MANTISSA", stored == DType::float8_e4m3   ? 3
                              : stored == DType::float8_e5m2 ? 2
                                                             : 0)
      .add("KEY_ORDER", loads_by_row(problem.k, paging.k, paging.page, problem.dim) ? abi::kByRow : abi::kByElement)
      .add("VALUE_ORDER", value_order(problem, paging))
      .add("KEY_GROUP", paging.k.group == problem.dim ? 0 : static_cast<int>(paging.k.group));
}

runtime::Defines make_defines(const AttentionProblem& problem, Shape shape) {
  const bool aligned = has_whole_quads(problem.q, problem.dim) && has_whole_quads(problem.out, problem.dim_v) &&
                       (problem.paging || (streams_as_quads(problem.k, problem.dim, shape) &&
                                           streams_as_quads(problem.v, problem.dim_v, shape)));
  runtime::Defines defines = tile_defines(problem, shape, operand_dtype(problem), aligned);
  defines.add("DROPOUT", static_cast<bool>(problem.dropout))
      .add("CONTIGUOUS_MASK", problem.mask.column_stride == 1)
      .add("VALUES_ARE_KEYS", values_are_keys(problem))
      .add("PAGED", problem.paging.has_value());
  if (problem.chosen) add_fault_define(defines, problem.variant);
  if (problem.paging) add_page_defines(problem, *problem.paging, defines);
  return defines;
}

}  // namespace

DType operand_dtype(const AttentionProblem& problem) {
  // Rotated numbers leave float16's range.
  if (problem.has_integer_cache()) return problem.dtype == DType::float32 ? DType::float32 : DType::bfloat16;
  return problem.dtype == DType::float32 && problem.precision == Precision::half ? DType::float16 : problem.dtype;
}

Shape choose_shape(const AttentionProblem& problem, const runtime::Limits& limits, int64_t rows, int most_row_tiles) {
  const int steps = ceil_div(static_cast<int>(std::max(problem.dim, problem.dim_v)), kSlab * slab_step(problem));
  for (int row_tiles = most_row_tiles; row_tiles >= 1; row_tiles /= 2) {
    if (row_tiles > 1 && 4 * row_tiles >= rows) continue;
    // Decode is bound by reading the keys, so SIMD groups that have no rows of their own take slices of the head.
    const int spare = std::min({kSimdGroups / row_tiles, steps, limits.max_threads / (abi::kLanes * row_tiles)});
    for (int slices = std::max(least_slices(problem), spare); slices <= 2 * kMostSlices; ++slices) {
      for (int keys = kMostBlockRows; keys >= 8; keys /= 2) {
        const Shape shape = {row_tiles, slices, keys, 1, slab_step(problem)};
        const Footprint footprint = footprint_of(problem, shape);
        if (has_good_occupancy(shape, footprint) && fits(shape, footprint, limits)) return shape;
      }
    }
  }
  refuse_limits("attention", problem, limits);
}

Shape with_twice_the_rows(const AttentionProblem& problem, Shape shape) {
  // A second row has its own softmax, position and score options too, so the tiles may take fewer registers than usual.
  constexpr int kLiveFloatsOfTwoRows = 76;
  const Shape doubled = {2 * shape.row_tiles, shape.slices, shape.block_rows, 2, shape.slab_step};
  return shape.slices == 1 && footprint_of(problem, doubled).live_floats <= kLiveFloatsOfTwoRows ? doubled : shape;
}

Shape forward_shape(const AttentionProblem& problem, const runtime::Limits& limits, std::optional<Tiles> tiles) {
  return tiles ? forced_shape(problem, *tiles, limits)
               : choose_shape(problem, limits, wanted_rows(problem), kMostRowTiles);
}

ForwardPlan plan_forward(const AttentionProblem& problem, const runtime::Limits& limits, std::optional<Tiles> tiles) {
  return plan_forward(problem, forward_shape(problem, limits, tiles));
}

ForwardPlan plan_forward(const AttentionProblem& problem, Shape shape) {
  const Work work = {.operand = operand_dtype(problem),
                     .pack = packed_heads(problem),
                     .product_quads = shape.quads(problem.dim) + shape.quads(problem.dim_v),
                     .partial_quads = shape.quads(problem.dim_v) + 1,
                     .score_cost = function_cost(problem, shape)};
  Schedule schedule = schedule_tiles(problem, shape, work);
  if (problem.paging && value_order(problem, *problem.paging) == abi::kByColumn) schedule.key_alignment = 4;
  return {footprint_of(problem, shape), schedule, shape, make_defines(problem, shape)};
}

std::string describe(const AttentionProblem& problem, const ForwardPlan& plan, const Launches& launches) {
  std::string text = describe(operand_dtype(problem), plan.shape);
  if (operand_dtype(problem) != problem.dtype) text.append(" from ").append(name_of(problem.dtype));
  if (problem.has_integer_cache())
    text.append(", ")
        .append(name_of(problem.key_format()))
        .append(" keys, ")
        .append(name_of(problem.value_format()))
        .append(" values");
  if (problem.chosen) text.append(", chosen keys");
  if (values_are_keys(problem)) text.append(", values from the keys");
  append_count(text, plan.shape.slices, "head slices");
  append_count(text, launches.most_splits, "splits");
  append_count(text, launches.count, "launches");
  if (problem.paging) text.append(" paged");
  return text;
}

}  // namespace foveal::metal::simdgroup
