#include <algorithm>

#include "backends/cuda/common/eight_bit.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/tiled_launch.h"

namespace foveal::cuda {
namespace {

abi::QuantizeParams quantize_params(const Call& call, const AttentionProblem& problem, const EightBitPlan& plan) {
  return {make_params(call, problem, plan),
          {.placement = plan.placement, .kv_heads = static_cast<int>(problem.kv_heads)},
          to_abi(problem.cu_seqlens_q),
          to_abi(problem.cu_seqlens_k),
          static_cast<int>(problem.batch),
          kFewQueries,
          plan.tradeoff};
}

/// The SMs that quantise while attention starts on the others, which hides the quantising's waits for memory.
int64_t count_quantizing_sms(const AttentionProblem& problem, int64_t processors, const EightBitPlan& plan) {
  constexpr int64_t kFewHeads = 4, kTilesInHead = 4;  // A head takes as long as so many tiles that see all its keys.
  const int64_t heads = (problem.packed() ? 1 : problem.batch) * problem.kv_heads, work = kTilesInHead * heads;
  const int64_t tiles = count_tiles(problem, plan.design);
  // Attention starts on a head once all its blocks are there, and must have a tile's time left after the last.
  if (!plan.design.overlaps || heads <= kFewHeads || tiles <= processors) return processors;
  const int64_t least = std::min(ceil_div(work * processors, tiles + work - processors), processors);
  // Where all tiles take equally long, the SMs that the last wave leaves idle may have the time.
  const int64_t usual = ceil_div(2 * processors, 5), idle = round_up(tiles, processors) - tiles;
  const bool idle_suffice =
      !plan.device_decides && !tiles_differ_by_position(problem) && idle >= std::max(work, processors / 6);
  return std::max(least, idle_suffice ? std::min(idle, usual) : usual);
}

uint64_t count_quantizers(const AttentionProblem& problem, const runtime::Limits& limits, const EightBitPlan& plan) {
  return std::min(count_quantizing_sms(problem, limits.processors, plan) * plan.quantizing_residents,
                  ceil_div<int64_t>(plan.placement.most_blocks * problem.kv_heads, plan.quantizing_teams));
}

}  // namespace

void place_sequences(Call& call, const AttentionProblem& problem, EightBitPlan& plan) {
  abi::Placement& placement = plan.placement;
  placement.totals = call.scratch<abi::Placement::Totals>(1);
  placement.marks = call.scratch<int>(2 * problem.batch);
  placement.ranks = placement.marks + problem.batch;
  placement.placed = call.scratch<abi::Placed>(placement.most_sequences);
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/eight_bit/place.cu");
  launch_with_functions(call, problem, call.compile(source, plan.defines)->kernel("place_sequences"),
                        {{1}, {abi::kPlacingThreads}}, quantize_params(call, problem, plan));
}

abi::AttentionParams make_8bit_params(Call& call, const AttentionProblem& problem, const EightBitPlan& plan) {
  abi::AttentionParams params = make_params(call, problem, plan);
  params.unit = 1;  // The kernels apply the scale.
  list_packed_tiles(call, problem, plan, params, /*checks_table=*/problem.paging.has_value());
  return params;
}

abi::Quantized quantize(Call& call, const AttentionProblem& problem, const EightBitPlan& plan) {
  const abi::BlockShape& shape = plan.design.shape;
  const uint64_t heads = plan.placement.most_sequences * problem.kv_heads;
  const uint64_t blocks = plan.placement.most_blocks * problem.kv_heads;
  abi::QuantizeParams params = quantize_params(call, problem, plan);
  abi::Quantized& all = params.quantized;
  // One allocation, in falling order of alignment
  all.blocks = call.scratch<char>(blocks * (shape.bytes() + sizeof(abi::BlockSource)) +
                                  heads * (shape.calibration_bytes() + sizeof(abi::QuantizedHead)));
  all.calibrations = all.blocks + blocks * shape.bytes();
  all.sources = reinterpret_cast<abi::BlockSource*>(all.calibrations + heads * shape.calibration_bytes());
  all.heads = reinterpret_cast<abi::QuantizedHead*>(all.sources + blocks);

  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/eight_bit/quantize.cu");
  const auto library = call.compile(source, plan.quantizing_defines);
  const uint64_t tensors = plan.design.integer_values ? 3 : 2, teams = plan.quantizing_teams;
  // The first may read the caller's tensors before it waits, so it overlaps only a launch of ours.
  call.launch(library->kernel("calibrate_heads"),
              {.groups = {heads}, .group_size = {tensors * abi::kCalibratingThreads}, .overlaps = plan.device_decides},
              params);
  call.launch(library->kernel("quantize_blocks"),
              {.groups = {count_quantizers(problem, call.limits(), plan)},
               .group_size = {teams * 2 * shape.keys},
               .group_memory = teams * shape.team_bytes(),
               .overlaps = true},
              params);
  return all;
}

}  // namespace foveal::cuda
