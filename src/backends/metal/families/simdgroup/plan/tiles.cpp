#include "backends/metal/families/simdgroup/plan/tiles.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "backends/metal/common/functions.h"
#include "backends/metal/families/simdgroup/plan/key_lists.h"
#include "base/numbers.h"
#include "base/text.h"
#include "problem/tiling.h"

namespace foveal::metal::simdgroup {
namespace {

/// With more threadgroup memory than this for each SIMD group, a core holds too few of them.
constexpr size_t kMemoryPerSimdGroup = 3584;
constexpr int kUsualLeastBlockRows = 16;

constexpr int64_t kMostFillingSplits = 64;

int64_t longest_split(Shape shape, const Work& work) {
  const int64_t accurate = accurate_keys(work.operand);
  // A tile with few rows takes as long to read a key as a full one takes to multiply it.
  const int64_t score = int64_t{4} * work.product_quads + work.score_cost;
  const int64_t brief = kGroupProducts / (std::max(shape.rows(), 8 * kMostRowTiles) * score);
  return std::max<int64_t>(std::min(accurate, brief) / work.passes / shape.block_rows, 1) * shape.block_rows;
}

/// A split with fewer keys would not repay the writing and combining of its partial results.
int64_t shortest_split(const AttentionProblem& problem, Shape shape, const Work& work) {
  constexpr int64_t kLeastKeys = 128, kKeysPerRow = 16;
  const int64_t keys =
      std::max(kLeastKeys, kKeysPerRow * std::min<int64_t>(typical_rows(problem, work.pack), shape.rows()));
  if (!problem.has_integer_cache() || !is_pass_of_few_queries(problem)) return keys;
  // Decoding is bound by memory, so a split should have as many bytes as it would in 16 bits.
  const auto bytes = [&](Format k, Format v) { return row_bytes(k, problem.dim) + row_bytes(v, problem.dim_v); };
  return std::max(keys,
                  keys * bytes(Format::float16, Format::float16) / bytes(problem.key_format(), problem.value_format()));
}

/// The splits of each tile that fill the GPU.
int64_t aim_splits(const AttentionProblem& problem, Shape shape, const Work& work, int64_t tiles) {
  const auto& chosen = problem.chosen;
  const int64_t keys = std::min(typical_keys(problem), chosen ? chosen->count * chosen->block : kMaxLength);
  return std::min({kBusyGroups / tiles, keys * work.passes / shortest_split(problem, shape, work),
                   ceil_div(keys, shape.block_rows)});
}

/// When decoding, any one sequence is spread over half of kBusyGroups.
int64_t aim_paged_splits(const AttentionProblem& problem, int64_t tiles) {
  constexpr int64_t kLeastAim = 8;
  if (is_pass_of_few_queries(problem)) return std::max(kBusyGroups / 2 / problem.kv_heads, kLeastAim);
  return problem.deterministic ? 1 : kBusyGroups / tiles;
}

}  // namespace

int Shape::slabs(int64_t dim) const { return round_up(ceil_div(static_cast<int>(dim), kSlab * slices), slab_step); }

int Shape::fetched(int64_t dim, int together) const {
  return together * ceil_div(block_rows / together * quads(dim), threads());
}

size_t block_memory(const AttentionProblem& problem, Shape shape, DType operand) {
  const size_t pitch = kSlab * static_cast<size_t>(shape.quads(std::max(problem.dim, problem.dim_v)) / 4 | 1);
  const size_t partial_scores = shape.slices > 1 ? shape.threads() * shape.block_rows / 8 : 1;
  return shape.block_rows * pitch * size_of(operand) + partial_scores * 2 * sizeof(float);
}

bool fits(Shape shape, const Footprint& footprint, const runtime::Limits& limits) {
  return shape.threads() <= limits.max_threads && footprint.group_memory <= limits.group_memory &&
         footprint.live_floats <= kLiveFloats;
}

bool has_good_occupancy(Shape shape, const Footprint& footprint) {
  return shape.block_rows <= kUsualLeastBlockRows ||
         footprint.group_memory <= kMemoryPerSimdGroup * std::max(shape.row_tiles * shape.slices, kMostRowTiles);
}

void refuse_limits(std::string_view operation, const AttentionProblem& problem, const runtime::Limits& limits) {
  throw std::runtime_error(concat(operation, ": at dim ", problem.dim, " and dim_v ", problem.dim_v,
                                  " no tiles fit in ", limits.max_threads, " threads and ", limits.group_memory,
                                  " bytes of threadgroup memory"));
}

bool streams_as_quads(const Strided& array, int64_t columns, Shape shape) {
  return has_whole_quads(array, columns) &&
         std::abs(array.row_stride) < std::numeric_limits<int32_t>::max() / shape.block_rows;
}

runtime::Defines tile_defines(const AttentionProblem& problem, Shape shape, DType operand, bool aligned) {
  runtime::Defines defines;
  defines.add("ELEMENT_DTYPE", static_cast<int>(problem.dtype))
      .add("OPERAND_DTYPE", static_cast<int>(operand))
      .add("HEAD_DIM", static_cast<int>(problem.dim))
      .add("HEAD_DIM_V", static_cast<int>(problem.dim_v))
      .add("ROW_TILES", shape.row_tiles)
      .add("OWN_ROW_TILES", shape.own_row_tiles)
      .add("HEAD_SLICES", shape.slices)
      .add("BLOCK_ROWS", shape.block_rows)
      .add("KEY_SLABS", shape.slabs(problem.dim))
      .add("VALUE_SLABS", shape.slabs(problem.dim_v))
      .add("ALIGNED_ROWS", aligned)
      .add("MASK_DTYPE", problem.mask ? static_cast<int>(problem.mask.dtype) : abi::kAbsent);
  if (has_block_map(problem)) defines.add("BLOCK_MAP", 1);
  if (problem.chosen) defines.add("CHOSEN_KEYS", 1);
  if (problem.presets) defines.add("PRESET_FUNCTION", problem.presets.function->source);
  add_score_defines(defines, problem.variant);
  return defines;
}

int64_t function_cost(const AttentionProblem& problem, Shape shape) {
  if (problem.variant == nullptr) return 0;
  const variant::Variant& variant = *problem.variant;
  const int64_t fault = problem.chosen ? cost_of(variant.fault) : 0;
  return shape.slices * (cost_of(variant.mask) + cost_of(variant.score) + cost_of(variant.score_gradients) + fault) +
         kAtomicCost * std::ssize(variant.differentiated);
}

bool has_block_map(const AttentionProblem& problem) {
  return !problem.chosen && (problem.mask || (problem.variant != nullptr && problem.variant->mask));
}

int64_t packed_heads(const AttentionProblem& problem) {
  // A tile skips only what is hidden from all its heads. So heads with masks of their own share one only if a head's
  // queries would not fill it.
  const bool own_masks = problem.mask.head_stride != 0 ||
                         (problem.variant != nullptr && (problem.variant->mask.inputs() & variant::kOnHead) != 0);
  if (own_masks && has_block_map(problem) && typical_rows(problem, 1) >= int64_t{8} * kMostRowTiles) return 1;
  const int64_t heads_per_kv = problem.heads / problem.kv_heads;
  return problem.seq_q * heads_per_kv <= kUnbounded ? heads_per_kv : 1;
}

int64_t Schedule::splits_for(int64_t keys) const {
  const int64_t filling = std::min(round_up(keys, block_rows) / shortest_split, aimed_splits);
  return std::max({filling, ceil_div(keys, longest_split), int64_t{1}});
}

Schedule schedule_tiles(const AttentionProblem& problem, Shape shape, const Work& work) {
  constexpr int64_t kMostTiles = std::numeric_limits<int32_t>::max();
  const int64_t lists = count_batch_heads(problem, work.pack);
  Schedule schedule = {.pack = work.pack, .tiles_per_head = tiles_per_head(problem, work.pack, shape.rows())};
  if (lists > kMostTiles / schedule.tiles_per_head || problem.batch > kMostTiles / 2) {
    throw std::invalid_argument(concat("attention: a call on a GPU may have ", kMostTiles, " tiles, but batch ",
                                       problem.batch, ", heads ", problem.heads, " and a length of ", problem.seq_q,
                                       " make more"));
  }
  schedule.tiles = lists * schedule.tiles_per_head;
  // A paged tile may start up to a quad of keys early.
  schedule.most_keys = std::min(problem.seq_k, problem.window_left + problem.window_right + shape.rows() + 4);
  if (problem.chosen) schedule.most_keys = most_listed_keys(problem, work.pack, shape.rows());
  schedule.block_rows = shape.block_rows;

  const int64_t aim =
      problem.paging ? aim_paged_splits(problem, schedule.tiles) : aim_splits(problem, shape, work, schedule.tiles);
  schedule.aimed_splits = std::clamp<int64_t>(aim, 1, kMostFillingSplits);
  schedule.longest_split = longest_split(shape, work);
  const int64_t shortest = (problem.paging ? 2 : 1) * shortest_split(problem, shape, work) / work.passes;
  schedule.shortest_split = std::max<int64_t>(shortest / shape.block_rows, 1) * shape.block_rows;
  schedule.split_bytes = int64_t{shape.rows()} * work.partial_quads * 4 * size_of(DType::float32);

  const double columns = 4.0 * work.product_quads * work.passes;
  schedule.key_products = (columns + 1.0 * work.score_cost * work.passes) * shape.rows();
  schedule.key_bytes = columns * size_of(problem.k.dtype);
  const double rows = problem.paging ? 1.0 * problem.paging->blocks * problem.paging->page
                                     : 1.0 * (problem.packed() ? 1 : problem.batch) * problem.seq_k;
  schedule.stored_keys = rows * problem.kv_heads;
  return schedule;
}

// Every call builds this text, so it avoids concat's slow stream.
std::string describe(DType operand, Shape shape) {
  std::string text = "metal ";
  text.append(name_of(operand)).append(" ");
  return text.append(std::to_string(shape.rows())).append("x").append(std::to_string(shape.block_rows));
}

void append_count(std::string& text, int64_t number, std::string_view what) {
  if (number > 1) text.append(", ").append(std::to_string(number)).append(" ").append(what);
}

}  // namespace foveal::metal::simdgroup
