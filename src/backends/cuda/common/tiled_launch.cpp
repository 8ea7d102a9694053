#include "backends/cuda/common/tiled_launch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <stdexcept>

#include "backends/cuda/common/scores.h"
#include "base/text.h"

namespace foveal::cuda {

using abi::u32;

abi::AttentionParams make_params(const Call& call, const AttentionProblem& problem, const Plan& plan,
                                 int64_t per_head) {
  const int64_t batch_heads = count_batch_heads(problem, plan.pack);
  constexpr int64_t kMostTiles = std::numeric_limits<int>::max();
  if (batch_heads > kMostTiles / (per_head * plan.chunks) || problem.batch > kMostTiles / 2) {
    throw std::invalid_argument(concat("attention: a call on a GPU may have ", kMostTiles, " tiles, but batch ",
                                       problem.batch, ", heads ", problem.heads, " and length ", problem.seq_q,
                                       " make more"));
  }
  // Enough heads to give every CTA that runs at once two tiles. See tile_index_at.
  const int64_t at_once = int64_t{call.limits().processors} * plan.resident * 2;
  const int64_t tail = tiles_differ_by_position(problem) && plan.stream_k_ctas == 0
                           ? std::min(batch_heads, ceil_div(at_once, per_head))
                           : 1;
  const float unit = score_unit(problem);
  abi::AttentionParams params = {
      .q = to_abi(problem.q),
      .k = to_abi(problem.k),
      .v = to_abi(problem.v),
      .out = to_abi(problem.out),
      .lse = to_abi(problem.lse),
      .mask = to_abi(problem.mask),
      .per_head = to_abi(problem.per_head),
      .sinks = to_abi(problem.sinks),
      .key_start = to_abi(problem.key_start),
      .key_end = to_abi(problem.key_end),
      .q_offsets = to_abi(problem.q_offsets),
      .score_tables = to_abi(problem.score_tables),
      .tile_limit = problem.selection.whole,
      .faults = {call.fault_log(), call.fault_tag(problem.fault_tag)},
      .seq_q = static_cast<int>(problem.seq_q),
      .seq_k = static_cast<int>(problem.seq_k),
      .dim = static_cast<int>(problem.dim),
      .dim_v = static_cast<int>(problem.dim_v),
      .heads_per_kv = static_cast<u32>(problem.heads / problem.kv_heads),
      .pack = static_cast<u32>(plan.pack),
      .head_groups = static_cast<u32>(problem.heads / plan.pack),
      .batch_heads = static_cast<u32>(batch_heads),
      .tiles_per_head = static_cast<u32>(per_head),
      .tail = static_cast<u32>(tail),
      .q_offset = static_cast<int>(problem.q_offset.value_or(0)),
      .bottom_right = !problem.q_offset,
      .window_left = static_cast<int>(problem.window_left),
      .window_right = static_cast<int>(problem.window_right),
      .scale = problem.scale,
      .unit = unit,
      .rate = static_cast<float>(unit * std::numbers::log2e),
      .paired_out = can_store_pairs(problem.out, problem.dim_v),
      .value_shrink = 1 / static_cast<float>(std::bit_ceil<uint64_t>(ceil_div(problem.seq_k, abi::kFloat32Segment))),
      .saved = to_abi(problem.saved),
      .dropout = {to_abi(problem.dropout.seeds), problem.dropout.seed, problem.dropout.threshold,
                  problem.dropout.keep_scale},
  };
  std::ranges::copy(problem.presets.numbers, params.preset_numbers);
  if (const auto& paging = problem.paging) {
    params.k = to_abi(problem.k, paging->k);
    params.v = to_abi(problem.v, paging->v);
    params.paging = to_abi(*paging);
  }
  return params;
}

void list_packed_tiles(Call& call, const AttentionProblem& problem, std::span<const TileRequest> requests,
                       bool owns_keys, bool checks_table) {
  abi::PackedTileParams listing = {.cu_seqlens_q = to_abi(problem.cu_seqlens_q),
                                   .cu_seqlens_k = to_abi(problem.cu_seqlens_k),
                                   .faults = {call.fault_log(), call.fault_tag(problem.fault_tag)},
                                   .batch = static_cast<int>(problem.batch),
                                   .seq_q = static_cast<int>(problem.seq_q),
                                   .seq_k = static_cast<int>(problem.seq_k),
                                   .owns_keys = owns_keys,
                                   .least_queries = static_cast<int>(problem.least_queries),
                                   .most_queries = static_cast<int>(problem.most_queries),
                                   .checks_table = checks_table,
                                   .window_left = static_cast<int>(problem.window_left),
                                   .marks = problem.selection.marks,
                                   .selected_mark = problem.selection.marked};
  if (problem.paging) listing.paging = to_abi(*problem.paging);
  abi::TileList* list = listing.lists;
  for (const auto& [params, tile_rows, of_keys] : requests) {
    auto* tiles = call.scratch<abi::PackedTile>(params->tiles_per_head + 1);
    auto* count = reinterpret_cast<u32*>(tiles + params->tiles_per_head);
    *list++ = {tiles, count, params->pack, static_cast<u32>(tile_rows), of_keys};
    params->packed_tiles = tiles;
    params->tile_limit = count;
  }
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/packed_tiles.cu");
  call.launch(call.compile(source, {})->kernel("list_packed_tiles"), {{requests.size()}, {abi::kListingThreads}},
              listing);
}

runtime::Launch persistent_launch(Call& call, const Plan& plan, const abi::AttentionParams& params, u32*& counter) {
  const uint64_t work_tiles = count_tiles(params) * plan.splits;
  const uint64_t ctas = std::min<uint64_t>(work_tiles, call.limits().processors);
  if (work_tiles > ctas) counter = call.counter();
  return launch_of(plan, {ctas});
}

}  // namespace foveal::cuda
