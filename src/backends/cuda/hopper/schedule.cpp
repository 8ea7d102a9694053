#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/hopper/hopper.h"

namespace foveal::cuda::hopper {

abi::Schedule make_schedule(Call& call, const AttentionProblem& problem, const Plan& plan, abi::HopperParams params,
                            uint64_t ctas) {
  const abi::BlockMask& block_mask = params.block_mask;
  if (block_mask.entries == nullptr) return {};
  const uint64_t batch_heads = uint64_t{block_mask.batches} * block_mask.heads;
  const uint64_t tiles = count_tiles(block_mask, params);
  const abi::StoredMasks stored = reserve_stored_masks(call, problem, plan, params, block_mask);
  // Tiles that all start at once need no order.
  if (stored.entries == nullptr && block_mask.segments == 1 && count_tiles(params) <= ctas) return {};
  auto* entries = call.scratch<abi::TileEntry>(2 * tiles + 1);
  params.schedule = {.by_place = entries,
                     .by_rank = entries + tiles,
                     .tail = reinterpret_cast<abi::u32*>(entries + 2 * tiles),
                     .ctas = static_cast<abi::u32>(ctas),
                     .stored = stored};
  static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/schedule.cu");
  launch_with_functions(call, problem, call.compile(source, plan.defines)->kernel("make_schedule"),
                        storing_launch(problem, plan, params, block_mask, params.schedule.stored, batch_heads), params);
  return params.schedule;
}

}  // namespace foveal::cuda::hopper
