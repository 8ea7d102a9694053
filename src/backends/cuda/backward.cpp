#include <limits>
#include <stdexcept>

#include "backends/cuda/backend.h"
#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/captured_gradients.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/score_tables.h"
#include "backends/cuda/common/sum_parts.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/families.h"
#include "base/log.h"
#include "base/text.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

using abi::u32;

ClearProblem mask_gradient_of(const BackwardProblem& p) {
  const Strided& grad = p.grad_mask;
  const auto extent = [](int64_t stride, int64_t size) { return stride == 0 ? 1 : size; };
  return {p.device,
          grad,
          extent(grad.batch_stride, p.batch),
          extent(grad.row_stride, p.seq_q),
          extent(grad.head_stride, p.heads),
          extent(grad.column_stride, p.seq_k)};
}

bool sums_mask_gradient(const BackwardProblem& p) {
  const ClearProblem grad = mask_gradient_of(p);
  return p.grad_mask && (grad.batch < p.batch || grad.rows < p.seq_q || grad.heads < p.heads || grad.columns < p.seq_k);
}

/// One call's launches: the rows' statistics, the passes, and whatever finishes their results.
class Backward {
 public:
  Backward(const BackwardProblem& problem, const Context& context)
      : call_(problem.device.index, context), problem_(problem) {
    rows_.grad_out = to_abi(problem.grad_out);
    if (!can_stream(problem.grad_out)) copy_grad_out();
    problem_.score_tables = fill_score_tables(call_, problem_);
    plan_ = plan_backward(problem_, call_.limits(), setting("FOVEAL_CUDA_FAMILY"));
    note_kernel(describe(problem_, plan_));
  }

  void run() {
    set_up_rows();
    problem_.chosen ? run_over_chosen_keys() : run_passes();
    if (problem_.grad_sinks) launch_rows("sum_sink_terms", problem_.heads);
  }

 private:
  void run_passes() {
    const bool has_keys = problem_.seq_k > 0;
    abi::PassParams keys = has_keys ? pass_params(plan_.keys) : abi::PassParams{};
    abi::PassParams queries = plan_.queries ? pass_params(*plan_.queries) : abi::PassParams{};
    if (problem_.packed()) {
      std::vector<TileRequest> lists = {{&rows_.view, abi::kQueryTile}};
      if (has_keys) lists.push_back({&keys.view, plan_.keys.tile_rows, /*of_keys=*/true});
      if (plan_.queries) lists.push_back({&queries.view, plan_.queries->tile_rows});
      list_packed_tiles(call_, problem_, lists, /*owns_keys=*/true);
    }

    const bool needs_rows = !plan_.keys.all_keys || plan_.mask || problem_.grad_sinks || rows_.grad_out_copy.data;
    if (needs_rows) launch_rows("prepare_rows", query_tiles());
    if (has_keys) launch_pass(plan_.keys, keys);
    if (plan_.queries) {
      const CapturedGradients captured(call_, problem_, queries);
      launch_pass(*plan_.queries, queries);
      captured.sum(call_);
    } else if (!plan_.keys.all_keys) {
      launch_rows("finish_rows", query_tiles(), /*overlaps=*/true);
    }
    if (plan_.mask) launch_mask_pass(*plan_.mask);
  }

  /// One pass, which adds to every gradient but dQ.
  void run_over_chosen_keys() {
    const Pass& pass = plan_.keys;
    abi::PassParams params = pass_params(pass);
    if (problem_.packed()) {
      const std::array<TileRequest, 2> lists = {{{&rows_.view, abi::kQueryTile}, {&params.view, pass.tile_rows}}};
      list_packed_tiles(call_, problem_, lists, /*owns_keys=*/true);
    }
    launch_rows("prepare_rows", query_tiles());
    if (problem_.grad_mask) clear(call_, mask_gradient_of(problem_));
    const CapturedGradients captured(call_, problem_, params);
    params.results[0] = to_abi(problem_.grad_q);
    pass.family->backward.launch(call_, problem_, pass, params);
    captured.sum(call_);
  }

  /// Packed tensors have a batch stride of 0, but may have no sequences.
  int64_t outer() const { return problem_.packed() ? 1 : problem_.batch; }
  uint64_t query_tiles() const { return count_tiles(rows_.view); }

  bool can_stream(const Strided& array) const {
    return size_of(array.dtype) == 2 ? can_map(array, problem_.dim_v) : rows_are_aligned(array, problem_.dim_v, 16);
  }

  /// The gradient of a sum has strides of 0, and should not cost the call its fast kernels.
  void copy_grad_out() {
    const int64_t columns = round_up(problem_.dim_v, 8), elements = outer() * problem_.seq_q * problem_.heads * columns;
    void* copy = call_.scratch<char>(elements * size_of(problem_.dtype));
    problem_.grad_out = contiguous(copy, problem_.dtype, outer(), problem_.seq_q, problem_.heads, columns);
    rows_.grad_out_copy = to_abi(problem_.grad_out);
  }

  abi::RowTiles make_row_tiles() {
    const int64_t per_batch_row = problem_.packed() ? 0 : ceil_div(problem_.seq_q, abi::kMmaRows);
    const int64_t per_head =
        problem_.packed() ? problem_.seq_q / abi::kMmaRows + problem_.batch + 2 : problem_.batch * per_batch_row;
    constexpr int64_t kMostRowTiles = std::numeric_limits<int>::max() - abi::kIdleRowTiles;
    if (per_head > kMostRowTiles / problem_.heads) {
      throw std::invalid_argument(concat("attention_backward: a call on a GPU may have ", kMostRowTiles,
                                         " row tiles of ", abi::kMmaRows, " queries, but batch ", problem_.batch,
                                         ", heads ", problem_.heads, " and seq_q ", problem_.seq_q, " make more"));
    }
    const int64_t row_tiles = per_head * problem_.heads, columns = round_up(problem_.dim, 16);
    return {.statistics = call_.scratch<float>((row_tiles + abi::kIdleRowTiles) * abi::kRowTileFloats),
            .addends = plan_.keys.takes_addends
                           ? call_.scratch<char>((row_tiles + abi::kIdleRowTiles) * abi::kRowTileAddendBytes)
                           : nullptr,
            .sums = plan_.keys.adds_dq && !plan_.keys.all_keys
                        ? call_.scratch<float>(row_tiles * abi::kMmaRows * columns)
                        : nullptr,
            .per_head = static_cast<u32>(per_head),
            .per_batch_row = static_cast<u32>(per_batch_row),
            .idle = static_cast<u32>(row_tiles),
            .sum_columns = static_cast<int>(columns)};
  }

  void set_up_rows() {
    rows_.view = make_params(call_, problem_, {}, tiles_per_head(problem_, 1, abi::kQueryTile));
    rows_.view.tail = rows_.view.batch_heads;  // Heads run fastest, as they usually do in memory.
    rows_.row_tiles = make_row_tiles();
    rows_.grad_lse = to_abi(problem_.grad_lse);
    rows_.grad_q = to_abi(problem_.grad_q);
    rows_.grad_sinks = to_abi(problem_.grad_sinks);
    if (problem_.grad_sinks) rows_.sink_terms = call_.scratch<float>(query_tiles());
  }

  void launch_rows(std::string_view kernel, uint64_t ctas, bool overlaps = false) const {
    runtime::Defines defines;
    defines.add("ELEMENT", static_cast<int>(problem_.dtype));
    static const runtime::Source source = embedded_source("backends/cuda/common/kernels/backward/rows.cu");
    call_.launch(call_.compile(source, defines)->kernel(kernel),
                 {.groups = {ctas}, .group_size = {abi::kRowThreads}, .overlaps = overlaps}, rows_);
  }

  abi::PassParams pass_params(const Pass& pass) const {
    const AttentionProblem view = view_of(pass, problem_);
    abi::PassParams params = {make_params(call_, view, pass, tiles_per_head(view, pass)), rows_.row_tiles};
    (pass.heads_apart ? params.heads_apart : params.view.heads_per_kv) = rows_.view.heads_per_kv;
    params.grad_lse = rows_.grad_lse;
    params.grad_q = rows_.grad_q;
    params.partial = pass.partial;
    params.splits = static_cast<u32>(pass.splits);
    for (size_t i = 0; i < 2; ++i) {
      params.own[i] = to_abi(*operands_of(pass.side, problem_).at(i));
      params.streamed[i] = to_abi(*operands_of(other(pass.side), problem_).at(i));
    }
    return params;
  }

  /// Says in `params` where the results go, launches the pass, and sums any splits.
  void launch(const Family::Backward& kernels, const Pass& pass, abi::PassParams& params,
              std::span<const ClearProblem> results) {
    std::vector<Parts> parts;
    for (size_t i = 0; i < results.size(); ++i) {
      if (pass.partial) params.split_strides[i] = parts.emplace_back(call_, results[i], pass.splits).stride();
      if (pass.heads_apart) parts[i].clear_first(call_);
      params.results[i] = to_abi(pass.partial ? parts[i].first() : results[i].array);
    }
    kernels.launch(call_, problem_, pass, params);
    for (const Parts& each : parts) each.sum(call_);
  }

  void launch_pass(const Pass& pass, abi::PassParams& params) {
    const BackwardProblem& p = problem_;
    const std::array<ClearProblem, 3> all = {{{p.device, p.grad_q, outer(), p.seq_q, p.heads, p.dim},
                                              {p.device, p.grad_k, outer(), p.seq_k, p.kv_heads, p.dim},
                                              {p.device, p.grad_v, outer(), p.seq_k, p.kv_heads, p.dim_v}}};
    const auto results = pass.side == Side::keys ? std::span(all).last(2) : std::span(all).first(1);
    const Reader reader = pass.side == Side::keys ? Reader::pass_over_keys : Reader::pass_over_queries;
    params.block_mask = build_block_mask(call_, p, pass, params.view, reader, pass.tile_rows);
    launch(pass.family->backward, pass, params, results);
  }

  void launch_mask_pass(const Pass& pass) {
    const ClearProblem result = mask_gradient_of(problem_);
    abi::PassParams params = pass_params(pass);
    launch(pass.family->mask_gradient, pass, params, {&result, 1});
  }

  Call call_;
  BackwardProblem problem_;
  BackwardPlan plan_;
  abi::RowParams rows_{};
};

}  // namespace

void attention_backward(const BackwardProblem& problem, const Context& context) {
  if (problem.deterministic && problem.chosen && sums_mask_gradient(problem)) {
    throw std::invalid_argument(
        "attention_backward: deterministic is set, but with indices on CUDA the gradient of a mask that is broadcast "
        "is "
        "summed in an order that varies; detach or expand the mask, or leave deterministic off");
  }
  if (problem.deterministic && has_captured_gradients(problem)) {
    throw std::invalid_argument(
        "attention_backward: deterministic is set, but on CUDA the gradient of a tensor that score_mod captures is "
        "summed in an order that varies; detach the tensor, or leave deterministic off");
  }
  Backward(problem, context).run();
}

}  // namespace foveal::cuda
