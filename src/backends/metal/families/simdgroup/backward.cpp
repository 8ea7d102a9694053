// Compiles and launches the backward kernels.
#include "backends/metal/families/simdgroup/plan/backward.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "backends/metal/common/row_pass.h"
#include "backends/metal/families/simdgroup/family.h"
#include "backends/metal/families/simdgroup/tiled_call.h"
#include "backends/metal/sources.h"
#include "base/log.h"

namespace foveal::metal::simdgroup {
namespace {

using runtime::Argument;

struct Compiled {
  BackwardPlan plan;
  std::shared_ptr<runtime::Library> tiles, mask;
};

/// Only compiled kernels know how many threads their registers leave room for. If too few, they are planned again.
Compiled compile(const BackwardProblem& problem, runtime::Device& device) {
  for (runtime::Limits limits = device.limits();;) {
    Compiled compiled = {plan_backward(problem, limits, forced_tiles())};
    // Another family's forward rounds the scores in its own way.
    compiled.plan.recomputes_stats |= &choose_family(problem, Pass::forward, device) != &kFamily;
    compiled.tiles =
        device.compile(source_of("backends/metal/families/simdgroup/kernels/backward.metal"), compiled.plan.defines);
    limits.max_threads = std::min(compiled.tiles->kernel("query_gradients").max_threads(),
                                  compiled.tiles->kernel("key_gradients").max_threads());
    if (compiled.plan.mask.owners > 0) {
      compiled.mask = device.compile(source_of("backends/metal/families/simdgroup/kernels/mask_gradient.metal"),
                                     compiled.plan.defines);
      limits.max_threads = std::min(limits.max_threads, compiled.mask->kernel("mask_gradient").max_threads());
    }
    if (compiled.plan.shape.threads() <= limits.max_threads) return compiled;
  }
}

class Backward final : public Plan {
 public:
  Backward(const BackwardProblem& problem, DeviceState& state)
      : problem_(problem), state_(state), bind_(state, problem.device), compiled_(compile(problem, state.device())) {}

  void launch() override {
    preprocess();
    const Launches queries = launch_grad_q();
    const Launches keys = problem_.seq_k > 0 ? launch_grad_kv() : Launches{};
    note_kernel(describe(problem_, plan_, queries, keys));
    if (plan_.mask.owners > 0) launch_grad_mask();
    if (problem_.grad_mask && plan_.mask.owners == 0) sum_rows(problem_.grad_mask, /*for_mask=*/true);
    if (problem_.grad_sinks) sum_rows(problem_.grad_sinks, /*for_mask=*/false);
  }

 private:
  Argument sinks(abi::Array& layout) const { return bind_.input(layout, problem_.sinks, {.heads = problem_.heads}); }

  void preprocess() {
    const Sizes rows = query_sizes(problem_), outputs = query_sizes(problem_, problem_.dim_v);
    abi::PreprocessParams params = {.copy = {.dtype = abi::kAbsent},
                                    .rows = static_cast<uint32_t>(problem_.seq_q),
                                    .dim = static_cast<uint32_t>(problem_.dim_v)};
    stats_ = bind_.row_quads(params.stats, rows);
    const Argument given = bind_.input(params.grad_out, problem_.grad_out, outputs);
    const Argument copy = plan_.copies_grad_out ? bind_.scratch(params.copy, problem_.dtype, outputs) : bind_.nothing();
    const std::array arguments = {Argument::of(params),
                                  stats_,
                                  copy,
                                  bind_.input(params.out, problem_.out, outputs),
                                  bind_.input(params.saved, problem_.saved, query_sizes(problem_, kSavedPerRow)),
                                  given,
                                  bind_.input(params.grad_lse, problem_.grad_lse, rows)};
    rows_->kernel("preprocess").launch(row_pass_grid(rows), arguments);
    grad_out_ = plan_.copies_grad_out ? copy : given;
    params_.grad_out = plan_.copies_grad_out ? params.copy : params.grad_out;
    params_.stats = params.stats;
  }

  Launches launch_grad_q() {
    const TiledCall call(state_, problem_, plan_.shape, plan_.queries, Tiling::queries, params_.attention);
    params_.recomputes_stats = plan_.recomputes_stats;
    const Argument new_stats =
        plan_.recomputes_stats ? Argument::of(state_.device().buffer(stats_.size)) : bind_.nothing();
    std::vector arguments = {Argument::of(params_),
                             call.sequences(),
                             stats_,
                             call.partials(),
                             bind_.output(params_.grad_q, problem_.grad_q, query_sizes(problem_, problem_.dim)),
                             new_stats,
                             sinks(params_.attention.sinks)};
    const std::vector shared = call.with_map(arguments);
    arguments.push_back(grad_out_);
    call.launch(*compiled_.tiles, "query_gradients", call.with_inputs(arguments), "combine_query_gradients", shared);
    if (plan_.recomputes_stats) stats_ = new_stats;
    return call.launches();
  }

  Launches launch_grad_kv() {
    const TiledCall call(state_, problem_, plan_.shape, plan_.keys, Tiling::keys, params_.attention);
    std::vector arguments = {Argument::of(params_), call.sequences(), call.partials(),
                             bind_.output(params_.grad_k, problem_.grad_k, key_sizes(problem_, problem_.dim)),
                             bind_.output(params_.grad_v, problem_.grad_v, key_sizes(problem_, problem_.dim_v))};
    const std::vector shared = call.with_map(arguments);
    arguments.insert(arguments.end(), {stats_, grad_out_});
    arguments = call.with_inputs(std::move(arguments));
    std::ranges::copy(call.captured_gradients(), std::back_inserter(arguments));
    call.launch(*compiled_.tiles, "key_gradients", arguments, "combine_key_gradients", shared);
    return call.launches();
  }

  void launch_grad_mask() const {
    const MaskSchedule& schedule = plan_.mask;
    abi::MaskParams params = {.backward = params_,
                              .owned = schedule.owned,
                              .summed = schedule.summed,
                              .summed_key_tiles = static_cast<uint32_t>(schedule.summed_key_tiles)};
    const TiledCall keys(state_, problem_, plan_.shape, schedule.keys, Tiling::keys, params.backward.attention);
    keys.map_all_tiles();
    const auto arguments = keys.with_inputs(
        {Argument::of(params), keys.sequences(),
         bind_.output(params.grad_mask, problem_.grad_mask, query_sizes(problem_, problem_.seq_k)), stats_, grad_out_});
    std::swap(params.grad_mask.row_stride, params.grad_mask.column_stride);
    const uint64_t threads = plan_.shape.threads();
    const int64_t most = std::max<int64_t>(static_cast<int64_t>(host::launch_budget() / schedule.owner_cost), 1);
    for (int64_t owner = 0; owner < schedule.owners; owner += most) {
      const uint64_t owners = std::min(most, schedule.owners - owner);
      params.first_owner = static_cast<uint32_t>(owner);
      for (int64_t step = 0; step < schedule.steps; step += schedule.steps_per_launch) {
        params.first_step = static_cast<uint32_t>(step);
        params.end_step = static_cast<uint32_t>(std::min(step + schedule.steps_per_launch, schedule.steps));
        compiled_.mask->kernel("mask_gradient")
            .launch({.groups = {owners}, .group_size = {threads}, .cost = schedule.owner_cost * owners}, arguments);
      }
    }
  }

  void sum_rows(const Strided& gradient, bool for_mask) const {
    const Sizes sizes = query_sizes(problem_);
    abi::RowSumParams params = {.stats = params_.stats, .for_mask = for_mask};
    abi::Axes owned{};
    divide_axes(
        gradient,
        {static_cast<uint32_t>(sizes.batch), static_cast<uint32_t>(sizes.heads), static_cast<uint32_t>(sizes.rows)},
        owned, params.summed);
    const std::array arguments = {Argument::of(params), bind_.output(params.result, gradient, sizes), stats_,
                                  sinks(params.sinks)};
    // A sum is bound by latency, so a few long ones take as long as enough to fill the GPU.
    constexpr double kTermCost = 1 << 6;
    const double term_cost = kTermCost * std::max(volume(owned), kBusyGroups);
    const int64_t terms = volume(params.summed);
    const int64_t most = std::max<int64_t>(static_cast<int64_t>(host::launch_budget() / term_cost), abi::kLanes);
    for (int64_t first = 0; first < terms; first += most) {
      params.first_term = static_cast<uint32_t>(first);
      params.end_term = static_cast<uint32_t>(std::min(first + most, terms));
      const double cost = term_cost * std::max<uint32_t>(params.end_term - params.first_term, abi::kLanes);
      const runtime::Launch launch = {
          .groups = {owned.rows, owned.heads, owned.batch}, .group_size = {abi::kLanes}, .cost = cost};
      rows_->kernel("sum_rows").launch(launch, arguments);
    }
  }

  const BackwardProblem& problem_;
  DeviceState& state_;
  Binder bind_;
  Compiled compiled_;
  const BackwardPlan& plan_ = compiled_.plan;
  std::shared_ptr<runtime::Library> rows_ = compile_row_pass(
      state_.device(), "backends/metal/families/simdgroup/kernels/backward_rows.metal", problem_.dtype);
  abi::BackwardParams params_{};
  Argument stats_, grad_out_;  ///< As params_ lays them out
};

}  // namespace

std::unique_ptr<Plan> compile_backward(const BackwardProblem& problem, DeviceState& state) {
  return std::make_unique<Backward>(problem, state);
}

}  // namespace foveal::metal::simdgroup
