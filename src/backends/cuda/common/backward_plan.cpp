#include "backends/cuda/common/backward_plan.h"

#include <algorithm>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/scores.h"

namespace foveal::cuda {
namespace {

/// Enough to fill the GPU, twice over if tiles differ in length, as long as they save the rows to repay the sum.
int64_t count_splits(const BackwardProblem& problem, const runtime::Limits& limits, const Pass& pass) {
  constexpr int64_t kLeastRows = 128, kLeastSaved = 512;
  const AttentionProblem view = view_of(pass, problem);
  const int64_t work_tiles = count_batch_heads(view, 1) * tiles_per_head(view, pass) * pass.chunks;
  const int64_t places = int64_t{limits.processors} * pass.resident * (tiles_differ_by_position(view) ? 2 : 1);
  const int64_t rows = typical_keys(view) * (problem.heads / view.heads);
  const int64_t splits = std::max<int64_t>(std::min(places / std::max<int64_t>(work_tiles, 1), rows / kLeastRows), 1);
  return rows - rows / splits >= kLeastSaved ? splits : 1;
}

}  // namespace

AttentionProblem view_from(Side side, const AttentionProblem& problem) {
  AttentionProblem view = problem;
  if (side == Side::queries) return view;
  view.heads = view.kv_heads;
  std::swap(view.seq_q, view.seq_k);
  std::swap(view.window_left, view.window_right);
  std::swap(view.mask.row_stride, view.mask.column_stride);
  return view;
}

AttentionProblem view_of(const Pass& pass, const AttentionProblem& problem) {
  AttentionProblem view = view_from(pass.side, problem);
  if (pass.heads_apart) view.heads = view.kv_heads = problem.heads;
  return view;
}

bool allows_all_keys(const AttentionProblem& problem) {
  constexpr int64_t kMostColumns = 256;  // of dK and dV, which stay in registers
  return size_of(problem.dtype) == 2 &&
         round_up<int64_t>(problem.dim, 16) + round_up<int64_t>(problem.dim_v, 16) <= kMostColumns &&
         problem.seq_k > 0 && !problem.packed() && !has_mask_function(problem) && !has_captured_gradients(problem);
}

bool allows_one_pass(const BackwardProblem& problem) {
  return !problem.deterministic && !has_captured_gradients(problem);
}

void complete_pass(const BackwardProblem& problem, Pass& pass) {
  // A floating mask is usually a bias, which hides nothing.
  const bool dense = problem.mask.dtype == DType::boolean && !pass.all_keys && dense_mask_repays(problem, pass);
  if ((dense || has_mask_function(problem)) && !problem.chosen) use_block_mask(pass);
  if (pass.side == Side::queries && has_captured_gradients(problem))
    pass.defines.add("DIFFERENTIATED_READS", static_cast<int>(problem.variant->differentiated.size()));
}

int64_t tiles_per_head(const AttentionProblem& view, const Pass& pass) {
  return tiles_per_head(view, pass.pack, pass.tile_rows) + (pass.side == Side::keys && view.key_start ? 1 : 0);
}

runtime::Defines pass_defines(const AttentionProblem& view, const Pass& pass) {
  runtime::Defines defines = score_defines(view);
  defines.add("BY_KEYS", pass.side == Side::keys)
      .add("OWN_ROWS", pass.tile_rows)
      .add("BLOCK_N", pass.tile_keys)
      .add("ADDS_DQ", pass.adds_dq)
      .add("SHARED_BYTES", static_cast<int>(pass.shared_bytes));
  return defines;
}

void place_results(const BackwardProblem& problem, const runtime::Limits& limits, Pass& pass,
                   bool (*can_store)(const Strided& array, int64_t columns)) {
  pass.splits = count_splits(problem, limits, pass);
  pass.partial = pass.splits > 1 || pass.heads_apart ||
                 (pass.side == Side::queries
                      ? !can_store(problem.grad_q, problem.dim)
                      : !can_store(problem.grad_k, problem.dim) || !can_store(problem.grad_v, problem.dim_v));
}

}  // namespace foveal::cuda
