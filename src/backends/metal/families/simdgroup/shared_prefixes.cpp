#include "backends/metal/families/simdgroup/shared_prefixes.h"

#include "backends/gpu_common/kernels/token_params.h"
#include "backends/metal/sources.h"
#include "base/numbers.h"

namespace foveal::metal::simdgroup {

using runtime::Argument;

// As in the forward, the kernel is planned again if its registers leave room for too few threads.
SharedPrefixes::SharedPrefixes(const AttentionProblem& problem, DeviceState& state)
    : problem_(problem), state_(state), bind_(state, problem.device) {
  for (runtime::Limits limits = state.device().limits();;) {
    plan_ = plan_shared_tiles(problem, limits);
    if (!plan_) return;
    library_ = state.device().compile(source_of("backends/metal/families/simdgroup/kernels/shared_tiles.metal"),
                                      plan_->tiles.defines);
    limits.max_threads = library_->kernel("attend_to_prefixes").max_threads();
    if (plan_->tiles.shape.threads() <= limits.max_threads) return;
  }
}

std::array<Argument, 2> SharedPrefixes::launch(const TiledCall& call, abi::AttentionParams& params) const {
  if (!plan_) return {bind_.nothing(), bind_.nothing()};
  const Argument lists = find_groups(), slots = Argument::of(state_.device().buffer(plan_->slot_bytes));
  const gpu::abi::PrefixParams& starts = plan_->lists.params;
  params.prefixes = {starts.links, starts.sequences, starts.members, starts.groups, starts.tiles};
  launch_tiles(call, params, lists, slots);
  library_->kernel("start_after_prefixes")
      .launch({{ceil_div<uint64_t>(params.listed, abi::kLanes)}, {abi::kLanes}},
              std::array{Argument::of(params), lists, call.sequences()});
  return {lists, slots};
}

std::string SharedPrefixes::describe() const {
  if (!plan_) return {};
  const Shape shape = plan_->tiles.shape;
  return ", shared tiles of " + std::to_string(shape.rows()) + "x" + std::to_string(shape.block_rows);
}

Argument SharedPrefixes::find_groups() const {
  const Paging& paging = *problem_.paging;
  gpu::abi::PrefixParams params = plan_->lists.params;
  const auto bind = [&](gpu::abi::PrefixIndices& to, const auto& indices, auto sizes) {
    abi::Array layout{};
    Argument argument = bind_.input(layout, indices, sizes);
    if (indices) to.origin = layout.origin * size_of(static_cast<DType>(layout.dtype));
    return argument;
  };
  const Sizes table = {.batch = problem_.batch, .columns = ceil_div(problem_.seq_k, paging.page)};
  Argument lists = Argument::of(state_.device().buffer(plan_->lists.scratch_words * sizeof(int32_t)));
  const std::array arguments = {Argument::of(params), lists, bind(params.table, paging.table, table),
                                bind(params.seq_lens, paging.seq_lens, problem_.batch),
                                bind(params.cu_seqlens_q, problem_.cu_seqlens_q, problem_.batch + 1)};
  const auto library = state_.device().compile(source_of("prefixes.h"), plan_->lists.defines);
  const runtime::Extent threads = {gpu::abi::kGroupThreads};
  library->kernel("match_prefixes").launch({{static_cast<uint64_t>(problem_.batch)}, threads}, arguments);
  library->kernel("list_shared_tiles").launch({.group_size = threads}, std::span(arguments).first(2));
  return lists;
}

void SharedPrefixes::launch_tiles(const TiledCall& call, abi::AttentionParams params, const Argument& lists,
                                  const Argument& slots) const {
  const ForwardPlan& plan = plan_->tiles;
  params.lookup = abi::kSharedTiles;
  params.tiles_per_head = static_cast<uint32_t>(plan.tiles_per_head);
  params.window_left = params.window_right = kUnbounded;
  std::vector arguments = call.with_inputs({Argument::of(params), lists, slots});
  if (needs_mapping(problem_, params)) {
    const BlockMapper mapper(state_, problem_, plan.shape,
                             plan_map(mapped_functions(problem_), params, plan.shape, plan, longest_lengths(plan)),
                             {lists, bind_.nothing(), call.captured()});
    mapper.prepare({}, params);
    if (has_block_map(problem_)) arguments.back() = mapper.map();
  }

  const SharedLaunches launches = cut_shared_tiles(problem_, plan, call.cost(), host::launch_budget());
  params.splits = static_cast<uint32_t>(launches.count);
  params.splitting.longest = static_cast<uint32_t>(launches.part_keys);
  const runtime::Launch launch = {.groups = {static_cast<uint64_t>(plan.tiles)},
                                  .group_size = {static_cast<uint64_t>(plan.shape.threads())},
                                  .cost = call.cost() / params.splits};
  for (params.first_split = 0; params.first_split < params.splits; ++params.first_split)
    library_->kernel("attend_to_prefixes").launch(launch, arguments);
}

}  // namespace foveal::metal::simdgroup
