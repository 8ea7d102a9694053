#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>

#include "backends/cuda/chosen/chosen.h"
#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/scores.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

struct Shape {
  int rows, keys;
  bool wgmma = false, own_in_shared = true;

  int padded(int64_t dim) const { return pad_columns(dim, wgmma); }

  /// Those whose scores one warp computes.
  int warp_keys() const { return std::max(keys * rows / (abi::kMmaRows * abi::kScatterWarps), 16); }

  /// See kernels/operands.cuh.
  size_t shared_bytes(const AttentionProblem& problem) const {
    const auto pitch = [&](size_t columns) { return columns * size_of(problem.dtype) + (wgmma ? 0 : 16); };
    const size_t key = pitch(padded(problem.dim)), value = pitch(padded(problem.dim_v));
    const size_t row = (own_in_shared ? key + value : 2 * sizeof(void*)) + 2 * pitch(keys);
    return rows * row + keys * (key + (values_are_keys(problem) ? 0 : value));
  }

  bool fits_memory(const AttentionProblem& problem, const runtime::Limits& limits) const {
    constexpr size_t kStaticBytes = 1024;
    return shared_bytes(problem) + kStaticBytes <= limits.group_memory;
  }

  bool fits_registers(const AttentionProblem& problem) const {
    const int scores = warp_keys() / 2, sums = rows * padded(problem.dim) / (32 * abi::kScatterWarps);
    const int options = key_registers(problem, scores) + mask_registers(problem, scores) +
                        (problem.presets.has_slope() ? scores : 0) +
                        function_registers(problem, scores, /*adds_to_captured=*/true);
    return sums + 2 * scores + options <= 192;
  }
};

bool is_aligned(const BackwardProblem& problem) {
  return inputs_are_aligned(problem) && rows_are_aligned(problem.grad_out, problem.dim_v, 16);
}

// The more rows a tile has, the fewer atomic additions there are for each.
constexpr std::array<Shape, 2> kWgmmaShapes = {{{128, 64, true}, {64, 64, true}}};
constexpr std::array<Shape, 7> kMmaShapes = {{{128, 32}, {64, 64}, {64, 32}, {32, 64}, {32, 32}, {32, 16}, {16, 16}}};

std::optional<Shape> first_to_fit(std::span<const Shape> shapes, const AttentionProblem& problem,
                                  const runtime::Limits& limits) {
  // With more, queries that choose unrelated keys would lose more in products than they save.
  constexpr int64_t kMostQueries = 64;
  const auto found = std::ranges::find_if(shapes, [&](const Shape& shape) {
    return shape.rows <= kMostQueries * problem.heads / problem.kv_heads && shape.fits_memory(problem, limits) &&
           shape.fits_registers(problem);
  });
  return found != shapes.end() ? std::optional(*found) : std::nullopt;
}

Shape choose_shape(const BackwardProblem& problem, const runtime::Limits& limits, bool allows_wgmma) {
  if (allows_wgmma && limits.architecture == 90 && size_of(problem.dtype) == 2 && is_aligned(problem)) {
    if (const auto shape = first_to_fit(kWgmmaShapes, problem, limits)) return *shape;
  }
  Shape smallest = kMmaShapes.back();
  smallest.own_in_shared = smallest.fits_memory(problem, limits);
  return first_to_fit(kMmaShapes, problem, limits).value_or(smallest);
}

}  // namespace

Pass plan_over_chosen_keys(const BackwardProblem& problem, const runtime::Limits& limits, std::string_view forced) {
  static const runtime::Source source = embedded_source("backends/cuda/chosen/kernels/backward.cu");
  const int64_t group = problem.heads / problem.kv_heads;
  if (problem.seq_q * group > kUnbounded) {
    throw std::invalid_argument(concat("attention_backward: with indices, a KV head on a GPU may have ", kUnbounded,
                                       " rows of queries, but it has ", group, " heads of ", problem.seq_q));
  }
  const Shape shape = choose_shape(problem, limits, /*allows_wgmma=*/forced != kChosenGeneralFamily.forced_by);
  Pass pass{{.family = shape.wgmma ? &kChosenHopperFamily : &kChosenGeneralFamily,
             .source = &source,
             .tile_rows = shape.rows,
             .tile_keys = shape.warp_keys(),
             .threads = 32 * abi::kScatterWarps,
             .shared_bytes = shape.shared_bytes(problem),
             .pack = group}};
  pass.defines = pass_defines(problem, pass);
  use_key_lists(problem, pass);
  pass.defines.add("WGMMA", shape.wgmma)
      .add("DIM", shape.padded(problem.dim))
      .add("DIM_V", shape.padded(problem.dim_v))
      .add("STEP_KEYS", shape.keys)
      .add("WARPS", abi::kScatterWarps)
      .add("ROW_TILES", 1)
      .add("VALUES_IN_KEYS", values_are_keys(problem))
      .add("OWN_IN_SHARED", shape.own_in_shared)
      .add("ALIGNED", is_aligned(problem))
      .add("PAIRED_DQ", can_store_pairs(problem.grad_q, problem.dim))
      .add("MASK_GRADIENT", static_cast<bool>(problem.grad_mask))
      .add("IN_TURNS", problem.deterministic);
  complete_pass(problem, pass);
  return pass;
}

}  // namespace foveal::cuda
