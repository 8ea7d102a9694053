// The family that has the backward pass over chosen keys. Their forward pass is the grouped or the general family's.
#include <algorithm>
#include <array>
#include <stdexcept>

#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/family.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/sum_parts.h"
#include "backends/cuda/common/tiled_launch.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

using abi::u32;

int padded(int64_t dim) { return round_up(static_cast<int>(dim), abi::kSumColumns); }

bool shares_tile_with_values(const AttentionProblem& problem) {
  return values_are_keys(problem) && (problem.dim_v == padded(problem.dim_v) || problem.dim_v == problem.dim);
}

struct Shape {
  int rows, keys;
  bool own_in_shared = true;

  /// Those whose scores one warp computes.
  int warp_keys() const { return std::max(keys * rows / (abi::kMmaRows * abi::kScatterWarps), 16); }

  /// See kernels/operands.cuh.
  size_t shared_bytes(const AttentionProblem& problem) const {
    const auto pitch = [&](size_t columns) { return columns * size_of(problem.dtype) + 16; };
    const size_t key = pitch(padded(problem.dim)), value = pitch(padded(problem.dim_v));
    const size_t row = 2 * sizeof(void*) + (own_in_shared ? key + value : 0) + 2 * pitch(keys);
    return rows * row + keys * (key + (shares_tile_with_values(problem) ? 0 : value));
  }
};

/// The more rows a tile has, the fewer atomic additions there are for each. Past 16 queries, though, unrelated choices
/// would cost more in products than that saves.
Shape choose_shape(const BackwardProblem& problem, const runtime::Limits& limits) {
  constexpr std::array<Shape, 7> kShapes = {{{128, 32}, {64, 64}, {64, 32}, {32, 64}, {32, 32}, {32, 16}, {16, 16}}};
  constexpr int64_t kMostQueries = 16, kMostSums = 144, kStaticBytes = 128;
  const int64_t useful_rows = std::max<int64_t>(kMostQueries * problem.heads / problem.kv_heads, 32);
  for (const Shape& shape : kShapes) {
    const bool fits = shape.rows * padded(problem.dim) <= kMostSums * 32 * abi::kScatterWarps &&
                      shape.shared_bytes(problem) + kStaticBytes <= limits.group_memory;
    if (fits && shape.rows <= useful_rows) return shape;
  }
  return {16, 16, /*own_in_shared=*/false};
}

Pass plan_pass(const BackwardProblem& problem, const runtime::Limits& limits, Side /*side*/) {
  static const runtime::Source source = embedded_source("backends/cuda/chosen/kernels/backward.cu");
  const int64_t group = problem.heads / problem.kv_heads;
  if (problem.seq_q * group > kUnbounded) {
    throw std::invalid_argument(concat("attention_backward: with indices, a KV head on a GPU may have ", kUnbounded,
                                       " rows of queries, but it has ", group, " heads of ", problem.seq_q));
  }
  const Shape shape = choose_shape(problem, limits);
  Pass pass{{.source = &source,
             .tile_rows = shape.rows,
             .tile_keys = shape.warp_keys(),
             .threads = 32 * abi::kScatterWarps,
             .shared_bytes = shape.shared_bytes(problem),
             .pack = group}};
  pass.defines = pass_defines(problem, pass);
  use_key_lists(problem, pass);
  pass.defines.add("DIM", padded(problem.dim))
      .add("DIM_V", padded(problem.dim_v))
      .add("STEP_KEYS", shape.keys)
      .add("WARPS", abi::kScatterWarps)
      .add("ROW_TILES", 1)
      .add("VALUES_IN_KEYS", shares_tile_with_values(problem))
      .add("OWN_IN_SHARED", shape.own_in_shared)
      .add("ALIGNED", inputs_are_aligned(problem) && rows_are_aligned(problem.grad_out, problem.dim_v, 16))
      .add("PAIRED_DQ", can_store_pairs(problem.grad_q, problem.dim))
      .add("MASK_GRADIENT", static_cast<bool>(problem.grad_mask))
      .add("IN_TURNS", problem.deterministic);
  return pass;
}

u32* zeros(Call& call, const AttentionProblem& problem, int64_t rows, int64_t columns) {
  u32* words = call.scratch<u32>(rows * columns);
  clear(call, {problem.device, contiguous(words, DType::float32, 1, rows, 1, columns), 1, rows, 1, columns});
  return words;
}

void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common) {
  const abi::KeyLists lists = list_keys(call, problem, pass, common.view);
  const int64_t batch = problem.packed() ? 1 : problem.batch;
  const auto rows = static_cast<uint64_t>(batch * problem.seq_k * problem.kv_heads);
  const int columns = padded(problem.dim), columns_v = padded(problem.dim_v);
  const uint64_t tiles = count_tiles(common.view);
  u32* marks = zeros(call, problem, batch * lists.heads, problem.seq_k);
  const abi::KeySums sums = {call.scratch<float>(rows * (columns + columns_v)), marks, columns, columns_v};

  static const runtime::Source source = embedded_source("backends/cuda/chosen/kernels/key_sums.cu");
  const auto helpers =
      call.compile(source, key_list_defines(problem, pass).add("ELEMENT", static_cast<int>(problem.dtype)));
  const abi::KeySumParams summing = {common.view, lists, sums, to_abi(problem.grad_k), to_abi(problem.grad_v), rows};
  const runtime::Launch for_each_row = {{ceil_div<uint64_t>(rows, abi::kKeySumThreads / 32)}, {abi::kKeySumThreads}};
  if (rows > 0) {
    call.launch(helpers->kernel("mark_keys"), {{tiles / problem.kv_heads * lists.heads}, {abi::kKeySumThreads}},
                summing);
    call.launch(helpers->kernel("clear_sums"), for_each_row, summing);
  }
  u32* progress = problem.deterministic ? zeros(call, problem, 1, static_cast<int64_t>(tiles) + 1) : nullptr;
  launch_with_functions(call, problem, call.compile(*pass.source, pass.defines)->kernel("backward_pass"),
                        launch_of(pass, {tiles}),
                        abi::ScatterParams{common, lists, sums, progress, to_abi(problem.grad_mask)});
  if (rows > 0) call.launch(helpers->kernel("finish_sums"), for_each_row, summing);
}

}  // namespace

extern const Family kChosenFamily = {
    .name = "chosen", .forced_by = "general", .backward = {.plan = plan_pass, .launch = launch_pass}};

}  // namespace foveal::cuda
