#include "backends/metal/families/simdgroup/key_lists.h"

#include <algorithm>
#include <array>

#include "backends/metal/families/simdgroup/plan/key_lists.h"
#include "backends/metal/sources.h"

namespace foveal::metal::simdgroup {

runtime::Argument list_keys(DeviceState& state, const AttentionProblem& problem, Shape shape,
                            const runtime::Argument& sequences, abi::AttentionParams& params) {
  using runtime::Argument;
  const ListPlan plan = plan_lists(problem, params, shape.rows(), host::launch_budget());
  const auto library =
      state.device().compile(source_of("backends/metal/families/simdgroup/kernels/key_lists.metal"), {});
  const runtime::Kernel& kernel = library->kernel("list_keys");
  const int threads = std::min(plan.threads, kernel.max_threads() / abi::kLanes * abi::kLanes);

  const ChosenKeys& chosen = *problem.chosen;
  params.lists = plan.layout;
  abi::ListParams own = {.attention = params,
                         .count = static_cast<uint32_t>(chosen.count),
                         .tile_rows = static_cast<uint32_t>(shape.rows()),
                         .threads = static_cast<uint32_t>(threads),
                         .own_lengths = problem.packed() || problem.paging};
  const Sizes sizes = {problem.packed() ? 1 : problem.batch, problem.seq_q, problem.kv_heads, chosen.count};
  Argument lists = Argument::of(state.device().buffer(plan.bytes()));
  const std::array arguments = {
      Argument::of(own),
      sequences,
      lists,
      Argument::of(state.device().buffer(plan.table_bytes())),
      Argument::of(state.fault()),
      Binder(state, problem.device).input(own.indices, chosen.count > 0 ? chosen.lists : Strided{}, sizes)};
  for (int64_t first = 0; first < plan.lists; first += plan.lists_per_launch) {
    const uint64_t groups = std::min(plan.lists_per_launch, plan.lists - first);
    own.first_list = static_cast<uint32_t>(first);
    kernel.launch({.groups = {groups}, .group_size = {own.threads}, .cost = plan.list_cost * groups}, arguments);
  }
  return lists;
}

}  // namespace foveal::metal::simdgroup
