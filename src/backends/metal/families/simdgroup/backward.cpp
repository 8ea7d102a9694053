// Compiles and launches the backward kernels.
#include "backends/metal/families/simdgroup/plan/backward.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "backends/metal/backend.h"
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
    Launches keys;
    if (problem_.seq_k > 0) keys = problem_.chosen ? launch_listed_grad_kv() : launch_grad_kv();
    note_kernel(describe(problem_, plan_, queries, keys));
    if (plan_.mask.owners > 0) launch_grad_mask();
    if (problem_.grad_mask && !plan_.tiles_sum_mask) sum_rows(problem_.grad_mask, /*for_mask=*/true);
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
    const std::vector outputs = key_outputs(call, call.partials());
    call.launch(*compiled_.tiles, "key_gradients", with_key_inputs(call, outputs), "combine_key_gradients",
                call.with_map(outputs));
    return call.launches();
  }

  /// With chosen keys. This gives the mask its gradient too.
  Launches launch_listed_grad_kv() {
    const TiledCall keys(state_, problem_, plan_.shape, plan_.keys, Tiling::keys, params_.attention);
    const int64_t quads = plan_.shape.quads(problem_.dim) + plan_.shape.quads(problem_.dim_v);
    const Argument sums = bind_.scratch(params_.key_sums, DType::float32, key_sizes(problem_, 4 * quads));
    const auto pass_over_sums = [&](int32_t stores) {
      std::vector arguments = key_outputs(keys, sums);
      arguments.push_back(Argument::of(stores));
      const runtime::Launch launch = {.groups = {static_cast<uint64_t>(plan_.keys.tiles)},
                                      .group_size = {abi::kLanes},
                                      .cost = 2.0 * sums.size * host::kByteCost};
      compiled_.tiles->kernel("pass_over_key_sums").launch(launch, arguments);
    };
    pass_over_sums(/*stores=*/0);
    add_to_key_sums(sums);
    pass_over_sums(/*stores=*/1);
    return {.count = plan_.listed.launches()};
  }

  void add_to_key_sums(const Argument& sums) const {
    const ListedSchedule& listed = plan_.listed;
    abi::BackwardParams params = params_;
    const TiledCall call(state_, problem_, listed.query_shape, listed.query_blocks, Tiling::listed_keys,
                         params.attention);
    if (plan_.tiles_sum_mask) clear_grad_mask();
    const auto arguments = with_key_inputs(call, {Argument::of(params), call.sequences(), sums, grad_mask(params)});
    const uint64_t threads = plan_.shape.threads();
    const int64_t blocks = listed.query_blocks.tiles_per_head;
    for (int64_t head = 0; head < listed.heads; head += listed.heads_per_launch) {
      for (int64_t block = 0; block < blocks; ++block) {
        for (int64_t tile = 0; tile < listed.key_tiles; tile += listed.key_tiles_per_launch) {
          const uint64_t heads = std::min(listed.heads_per_launch, listed.heads - head);
          const uint64_t tiles = std::min(listed.key_tiles_per_launch, listed.key_tiles - tile);
          params.attention.first_tile = static_cast<uint32_t>(head * blocks + block);
          params.first_key_tile = static_cast<uint32_t>(tile);
          compiled_.tiles->kernel("key_gradients")
              .launch({.groups = {heads, tiles}, .group_size = {threads}, .cost = listed.tile_cost * heads * tiles},
                      arguments);
        }
      }
    }
  }

  /// The arguments that the kernels which store dK and dV start with.
  std::vector<Argument> key_outputs(const TiledCall& call, const Argument& partials) {
    return {Argument::of(params_), call.sequences(), partials,
            bind_.output(params_.grad_k, problem_.grad_k, key_sizes(problem_, problem_.dim)),
            bind_.output(params_.grad_v, problem_.grad_v, key_sizes(problem_, problem_.dim_v))};
  }

  std::vector<Argument> with_key_inputs(const TiledCall& call, std::vector<Argument> arguments) const {
    arguments.insert(arguments.end(), {stats_, grad_out_});
    arguments = call.with_inputs(std::move(arguments));
    std::ranges::copy(call.captured_gradients(), std::back_inserter(arguments));
    return arguments;
  }

  /// Transposed, and absent unless the tiles sum it.
  Argument grad_mask(abi::BackwardParams& params) const {
    Argument argument = bind_.output(params.grad_mask, plan_.tiles_sum_mask ? problem_.grad_mask : Strided{},
                                     query_sizes(problem_, problem_.seq_k));
    std::swap(params.grad_mask.row_stride, params.grad_mask.column_stride);
    return argument;
  }

  void clear_grad_mask() const {
    const Strided& gradient = problem_.grad_mask;
    const auto size = [](int64_t stride, int64_t full) { return stride != 0 ? full : 1; };
    clear({problem_.device, gradient, size(gradient.batch_stride, problem_.batch),
           size(gradient.row_stride, problem_.seq_q), size(gradient.head_stride, problem_.heads),
           size(gradient.column_stride, problem_.seq_k)},
          state_.device());
  }

  void launch_grad_mask() const {
    const MaskSchedule& schedule = plan_.mask;
    abi::MaskParams params = {.backward = params_,
                              .owned = schedule.owned,
                              .summed = schedule.summed,
                              .summed_key_tiles = static_cast<uint32_t>(schedule.summed_key_tiles)};
    const TiledCall keys(state_, problem_, plan_.shape, schedule.keys, Tiling::keys, params.backward.attention);
    keys.map_all_tiles();
    const auto arguments =
        keys.with_inputs({Argument::of(params), keys.sequences(), grad_mask(params.backward), stats_, grad_out_});
    const uint64_t threads = plan_.shape.threads();
    const int64_t most = launch_share(host::launch_budget(), schedule.owner_cost);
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
