#include "backends/cuda/common/split_kv.h"

#include <algorithm>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/tiled_launch.h"
#include "base/numbers.h"

namespace foveal::cuda {
namespace {

/// Fewer do not repay a second launch to combine their splits.
constexpr int64_t kLeastKeys = 512;

/// Enough to fill the GPU once, as long as each split has the keys to repay the second launch.
int64_t count_splits(const AttentionProblem& problem, int64_t places, const Plan& plan) {
  constexpr int64_t kLeastKeysEach = 128;
  const int64_t keys = typical_keys(problem);
  if (keys < kLeastKeys) return 1;
  const int64_t rows = problem.seq_q * plan.pack;
  const int64_t tiles = std::max(ceil_div(rows, plan.tile_rows), problem.packed() ? problem.batch : 0);
  const int64_t work_tiles = count_batch_heads(problem, plan.pack) * tiles * plan.chunks;
  const int64_t most =
      std::max<int64_t>(keys / std::max<int64_t>(kLeastKeysEach, 8 * std::min<int64_t>(rows, plan.tile_rows)), 1);
  const int64_t blocks = ceil_div(keys, plan.tile_keys);
  return ceil_div(blocks, ceil_div(blocks, std::clamp<int64_t>(places / work_tiles, 1, most)));
}

/// Stream-K leaves a few CTAs out if the rest can then take whole sequences, or equal parts of one, as they do when the
/// sequences are equally long. Fewer tiles are then started and combined.
int64_t prefer_whole_sequences(int64_t ctas, int64_t sequences) {
  constexpr int64_t kIdleShare = 16;
  for (int64_t fewer = ctas; sequences > 0 && kIdleShare * (ctas - fewer) <= ctas; --fewer) {
    if (sequences % fewer == 0 || fewer % sequences == 0) return fewer;
  }
  return ctas;
}

abi::SplitKvParams prepare(Call& call, const AttentionProblem& problem, const Plan& plan) {
  abi::SplitKvParams params = {make_params(call, problem, plan), static_cast<abi::u32>(plan.chunks),
                               static_cast<abi::u32>(plan.splits)};
  list_packed_tiles(call, problem, plan, params);
  if (problem.chosen) {
    params.lists = list_keys(call, problem, plan, params);
  } else {
    params.block_mask = build_block_mask(call, problem, plan, params, Reader::forward, plan.tile_rows);
  }
  return params;
}

/// For `tiles` tiles of `rows` rows. Each gets the warps that it can use, as long as the GPU holds them all at once.
runtime::Launch combine_launch(runtime::Extent tiles, int64_t rows, int64_t places) {
  const int64_t useful = ceil_div(rows * abi::kCombineWays, int64_t{abi::kCombineThreads / 32});
  tiles.z = std::clamp<int64_t>(places / static_cast<int64_t>(tiles.x * tiles.y), 1, useful);
  return {.groups = tiles, .group_size = {abi::kCombineThreads}, .overlaps = true};
}

/// See SplitKvParams::prefill_cost. The rates are those of one SM of an H100, in a nanosecond.
float prefill_cost(const AttentionProblem& problem, const Plan& plan) {
  constexpr double kBytes = 50, kOperations = 4900;
  const double reading = size_of(problem.k.dtype) / kBytes, multiplying = 2 / kOperations;
  const double block = plan.tile_keys * std::max(reading, plan.tile_rows * multiplying);
  return static_cast<float>(static_cast<double>(plan.pack) * multiplying / block);
}

}  // namespace

bool runs_beside_prefill(const AttentionProblem& problem, const runtime::Limits& limits) {
  return limits.architecture == 90 && is_pass_of_few_queries(problem) && problem.seq_q > problem.most_queries &&
         !problem.deterministic;
}

int64_t heads_in_tile(const AttentionProblem& problem) {
  const int64_t group = problem.heads / problem.kv_heads;
  return problem.seq_q * group <= kUnbounded ? group : 1;
}

void split_keys(const AttentionProblem& problem, const runtime::Limits& limits, Plan& plan) {
  constexpr int64_t kFixedSplits = 8, kLeastKeysAlone = 64;
  // Stream-K counts in 32 bits. A batch with more blocks has tiles enough without it.
  constexpr int64_t kMostLineBlocks = 1 << 30, kMostGap = 4;
  const int64_t places = int64_t{limits.processors} * plan.resident;
  // Lists of chosen keys are about equally long, and so need no stream-K.
  if (!problem.paging || (problem.chosen && !problem.deterministic)) {
    plan.splits = count_splits(problem, places, plan);
  } else if (problem.deterministic) {
    // The lengths are on the device, and stream-K would tie one sequence's rounding to the others.
    plan.splits = is_pass_of_few_queries(problem) ? kFixedSplits : 1;
  } else if (typical_keys(problem) >= kLeastKeys) {
    const int64_t ctas = std::max<int64_t>(places * plan.lines / count_lines(problem, plan), 1);
    const int64_t tiles = (problem.packed() ? 1 : problem.batch) * tiles_per_head(problem, plan.pack, plan.tile_rows);
    const int64_t blocks = ceil_div(problem.seq_k, int64_t{plan.tile_keys});
    if (tiles == 1 && problem.seq_q * plan.pack <= abi::kMmaRows && !problem.packed()) {
      // Equal splits of one small tile are as even as stream-K, and start sooner.
      plan.splits = std::min(ctas, ceil_div(typical_keys(problem), kLeastKeysAlone));
    } else if (tiles <= kMostLineBlocks / (blocks + kMostGap)) {
      plan.stream_k_ctas = static_cast<int>(prefer_whole_sequences(ctas, problem.batch));
    }
  }
}

float* allocate_partials(Call& call, const Plan& plan, uint64_t rows) {
  return call.scratch<float>(rows * (plan.chunk_columns + abi::kPartialExtra));
}

StreamKLaunch::StreamKLaunch(Call& call, const AttentionProblem& problem, const Plan& plan,
                             std::optional<int64_t> own_slots)
    : call_(call),
      problem_(problem),
      plan_(plan),
      library_(call.compile(*plan.source, plan.defines)),
      params_(prepare(call, problem, plan)),
      has_prefixes_(own_slots.has_value()) {
  const int64_t teams = int64_t{plan.stream_k_ctas} * plan.teams;
  const int64_t line_partials = 2 * teams * plan.tile_rows + own_slots.value_or(0) * plan.pack;
  params_.line_partials = static_cast<abi::u32>(line_partials);
  params_.partials = allocate_partials(call, plan, count_lines(problem, plan) * line_partials);
  params_.split_tiles =
      call.scratch<abi::SplitTile>(has_prefixes_ ? count_tiles(params_) / params_.head_groups : teams);
  if (plan.resident == 1 && runs_beside_prefill(problem, call.limits()))
    params_.prefill_cost = prefill_cost(problem, plan);
}

void StreamKLaunch::attend() const {
  runtime::Launch launch = launch_of(plan_, {static_cast<uint64_t>(count_lines(problem_, plan_) / plan_.lines),
                                             static_cast<uint64_t>(plan_.stream_k_ctas)});
  // The kernel may read the caller's tensors before it waits, so it overlaps only a launch of ours.
  launch.overlaps = has_prefixes_ || (problem_.packed() && !plan_.block_mask);
  launch_with_functions(call_, problem_, library_->kernel("attention"), launch, params_);
}

void StreamKLaunch::combine() const {
  const int64_t teams = int64_t{plan_.stream_k_ctas} * plan_.teams;
  if (teams == 1 && !has_prefixes_) return;
  constexpr int64_t kMostGridRows = 4096;
  const int64_t rows = std::min<int64_t>(typical_rows(problem_, plan_.pack), plan_.tile_rows);
  const int64_t tiles =
      has_prefixes_ ? std::min(problem_.batch * ceil_div(typical_rows(problem_, plan_.pack), rows), kMostGridRows)
                    : teams;
  const int places = call_.limits().processors * abi::kCombineResidents / (has_prefixes_ ? 2 : 1);
  const runtime::Extent grid = {static_cast<uint64_t>(count_lines(problem_, plan_)), static_cast<uint64_t>(tiles)};
  runtime::Launch launch = combine_launch(grid, rows, places);
  // CTAs that waited for their turn would hold the SMs that the prefill is to have.
  launch.overlaps = !runs_beside_prefill(problem_, call_.limits());
  launch_with_functions(call_, problem_, library_->kernel("combine_stream_k"), launch, params_);
}

void combine_splits(Call& call, const AttentionProblem& problem, runtime::Library& library,
                    const abi::SplitKvParams& params, int64_t rows) {
  const int64_t places = int64_t{call.limits().processors} * abi::kCombineResidents / 2;
  launch_with_functions(call, problem, library.kernel("combine_splits"),
                        combine_launch({count_tiles(params) * params.chunks}, rows, places), params);
}

void launch_split_kv(Call& call, const AttentionProblem& problem, const Plan& plan) {
  if (plan.stream_k_ctas > 0) {
    const StreamKLaunch launch(call, problem, plan);
    launch.attend();
    return launch.combine();
  }
  const auto library = call.compile(*plan.source, plan.defines);
  abi::SplitKvParams params = prepare(call, problem, plan);
  const uint64_t work_tiles = count_tiles(params) * params.chunks;
  const bool combines_after = plan.splits > 1 && !plan.combines_in_cluster;
  if (combines_after) params.partials = allocate_partials(call, plan, work_tiles * params.splits * plan.tile_rows);
  runtime::Launch launch = launch_of(plan, {work_tiles, params.splits});
  // With chosen keys a CTA can take many tiles, and one that fills its SM then starts each while it ends the last.
  const runtime::Extent one_wave = {std::min<uint64_t>(work_tiles, call.limits().processors * plan.resident)};
  if (problem.chosen && plan.splits == 1 && plan.resident == 1) launch.groups = one_wave;
  launch.overlaps = problem.chosen.has_value();  // with the launch that lists the keys
  if (plan.combines_in_cluster) launch.cluster_rows = static_cast<int>(plan.splits);
  launch_with_functions(call, problem, library->kernel("attention"), launch, params);
  if (combines_after) {
    combine_splits(call, problem, *library, params, std::min<int64_t>(plan.tile_rows, problem.seq_q * plan.pack));
  }
  if (problem.chosen && queries_in_tile(problem, plan) > 1) {
    params.lists.repairs = params.splits = 1;  // See kernels/chosen/splits.cuh.
    launch.groups = one_wave;
    launch_with_functions(call, problem, library->kernel("attention"), launch, params);
  }
}

}  // namespace foveal::cuda
