#include "backends/metal/families/simdgroup/tiled_call.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "backends/metal/families/simdgroup/key_lists.h"
#include "backends/metal/families/simdgroup/paged_cache.h"
#include "backends/metal/families/simdgroup/sequences.h"
#include "problem/dropout.h"

namespace foveal::metal::simdgroup {
namespace {

using runtime::Argument;

abi::AttentionParams make_params(const AttentionProblem& problem, const Schedule& schedule) {
  return {.dropout = {.seed = problem.dropout.seed,
                      .row_step = dropout::kQueryStep,
                      .column_step = dropout::kKeyStep,
                      .threshold = problem.dropout.threshold,
                      .keep_scale = problem.dropout.keep_scale},
          .whole = {.queries = static_cast<int32_t>(problem.seq_q),
                    .key_end = static_cast<int32_t>(problem.seq_k),
                    .offset = static_cast<int32_t>(problem.q_offset.value_or(problem.seq_k - problem.seq_q))},
          .heads_per_kv = static_cast<uint32_t>(problem.heads / problem.kv_heads),
          .pack = static_cast<uint32_t>(schedule.pack),
          .head_groups = static_cast<uint32_t>(problem.heads / schedule.pack),
          .tiles_per_head = static_cast<uint32_t>(schedule.tiles_per_head),
          .splitting = {.aimed = static_cast<uint32_t>(schedule.aimed_splits),
                        .shortest = static_cast<uint32_t>(schedule.shortest_split),
                        .longest = static_cast<uint32_t>(schedule.longest_split)},
          .alignment = schedule.key_alignment,
          .window_left = static_cast<int32_t>(problem.window_left),
          .window_right = static_cast<int32_t>(problem.window_right),
          .scale = problem.scale,
          .fault_tag = problem.fault_tag};
}

/// For a kernel whose rows are keys.
void transpose_scores(abi::AttentionParams& params) {
  params.head_groups /= params.heads_per_kv;
  std::swap(params.mask.row_stride, params.mask.column_stride);
  std::swap(params.dropout.row_step, params.dropout.column_step);
}

/// For a grid of tiles of keys.
void transpose_tiles(abi::AttentionParams& params) {
  params.transposed = 1;
  params.whole.offset = -params.whole.offset;
  std::swap(params.whole.queries, params.whole.key_end);
  std::swap(params.window_left, params.window_right);
}

/// From the sizes alone, the plan must allow for one sequence that has all the keys. Where that would make very many
/// launches, most of them nearly idle, it costs less to wait for the GPU and read the true lengths. A call on host
/// memory has waited already. Chosen keys are bounded by their count.
TileLengths find_lengths(const AttentionProblem& problem, const Schedule& schedule, const abi::AttentionParams& params,
                         const Argument& sequences) {
  constexpr double kLaunchesWorthAWait = 32;
  const double budget = host::launch_budget();
  TileLengths lengths = longest_lengths(schedule);
  const double unmeasured = budget * (problem.device.type == DeviceType::cpu ? 1 : kLaunchesWorthAWait);
  if ((problem.packed() || problem.paging) && !problem.chosen && total_cost(schedule, lengths) > unmeasured) {
    std::vector<abi::Sequence> list(params.listed);
    sequences.buffer->read(list.data(), list.size() * sizeof(abi::Sequence));
    lengths = listed_lengths(schedule, params, list);
  }
  return lengths;
}

}  // namespace

// Packed tensors count as one batch row, even if they hold no sequence.
Sizes query_sizes(const AttentionProblem& problem, int64_t columns) {
  return {problem.packed() ? 1 : problem.batch, problem.seq_q, problem.heads, columns};
}

Sizes key_sizes(const AttentionProblem& problem, int64_t columns) {
  return {problem.packed() ? 1 : problem.batch, problem.seq_k, problem.kv_heads, columns};
}

TiledCall::TiledCall(DeviceState& state, const AttentionProblem& problem, Shape shape, const Schedule& schedule,
                     Tiling tiling, abi::AttentionParams& params)
    : state_(state), shape_(shape), params_(params) {
  const Binder bind(state, problem.device);
  params = make_params(problem, schedule);
  std::ranges::copy(problem.presets.numbers, params.preset_numbers);
  const auto [k, v] = problem.paging ? bind_caches(bind, problem, params)
                                     : std::array{bind.input(params.k, problem.k, key_sizes(problem, problem.dim)),
                                                  bind.input(params.v, problem.v, key_sizes(problem, problem.dim_v))};
  const Argument mask = bind.input(params.mask, problem.mask, query_sizes(problem, problem.seq_k));
  inputs_ = {bind.input(params.q, problem.q, query_sizes(problem, problem.dim)),
             k,
             v,
             mask,
             bind.input(params.per_head, problem.per_head,
                        {.batch = std::max<int64_t>(problem.batch, 1), .heads = problem.heads}),
             bind.input(params.dropout.seeds, problem.dropout.seeds, 1)};
  if (problem.paging) std::ranges::copy(bind_paging(state, problem, params.paging), std::back_inserter(inputs_));
  if (tiling != Tiling::queries) transpose_scores(params);
  if (tiling == Tiling::keys) transpose_tiles(params);
  sequences_ = list_sequences(state, problem, shape, schedule, params);
  const TileLengths lengths = find_lengths(problem, schedule, params, sequences_);
  int64_t most_tiles = schedule.tiles;
  if (problem.variant != nullptr) functions_.emplace(bind, *problem.variant);
  std::ranges::copy(captured(), std::back_inserter(inputs_));
  if (needs_mapping(problem, params)) {
    const MapPlan map = plan_map(mapped_functions(problem), params, shape, schedule, lengths);
    mapper_.emplace(state, problem, shape, map, BlockMapper::Inputs{sequences_, mask, captured()});
    if (has_block_map(problem)) map_ = mapper_->map();
    if (!map.whole) most_tiles = map.rows;
  }
  if (problem.chosen && tiling != Tiling::keys) map_ = list_keys(state, problem, shape, sequences_, params);
  launches_ = cut_into_launches(schedule, lengths, host::launch_budget(), most_tiles);
  cost_ = total_cost(schedule, lengths);
}

std::span<const Argument> TiledCall::captured() const {
  return functions_ ? functions_->inputs() : std::span<const Argument>();
}

std::span<const Argument> TiledCall::captured_gradients() const {
  return functions_ ? functions_->gradients() : std::span<const Argument>();
}

Argument TiledCall::partials() const {
  return Argument::of(launches_.most_splits > 1 ? state_.device().buffer(launches_.scratch_bytes)
                                                : state_.placeholder());
}

std::vector<Argument> TiledCall::with_inputs(std::vector<Argument> arguments) const {
  arguments.insert(arguments.end(), inputs_.begin(), inputs_.end());
  return with_map(std::move(arguments));
}

std::vector<Argument> TiledCall::with_map(std::vector<Argument> arguments) const {
  if (map_) arguments.push_back(*map_);
  return arguments;
}

void TiledCall::map_all_tiles() const {
  if (mapper_) mapper_->prepare({}, params_);
}

void TiledCall::launch(runtime::Library& library, std::string_view kernel, std::span<const Argument> arguments,
                       std::string_view combine, std::span<const Argument> combine_arguments) const {
  const uint64_t threads = shape_.threads();
  const uint64_t combined_rows = std::min<int64_t>(shape_.rows(), int64_t{params_.whole.queries} * params_.pack);
  for (const TileSpan& span : launches_.spans) {
    const uint64_t tiles = span.tiles;
    params_.first_tile = static_cast<uint32_t>(span.first_tile);
    params_.splits = static_cast<uint32_t>(span.splits);
    if (mapper_) mapper_->prepare(span, params_);
    for (int64_t first = 0; first < span.splits; first += span.splits_per_launch) {
      const uint64_t splits = std::min(span.splits_per_launch, span.splits - first);
      params_.first_split = static_cast<uint32_t>(first);
      library.kernel(kernel).launch({.groups = {tiles, splits}, .group_size = {threads}, .cost = span.launch_cost},
                                    arguments);
    }
    if (span.splits == 1) continue;
    library.kernel(combine).launch({{tiles, combined_rows}, {abi::kLanes}}, combine_arguments);
  }
}

}  // namespace foveal::metal::simdgroup
