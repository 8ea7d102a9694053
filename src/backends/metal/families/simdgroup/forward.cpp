// Compiles and launches the forward kernel.
#include "backends/metal/families/simdgroup/plan/forward.h"

#include <utility>

#include "backends/metal/families/simdgroup/family.h"
#include "backends/metal/families/simdgroup/shared_prefixes.h"
#include "backends/metal/families/simdgroup/tiled_call.h"
#include "backends/metal/sources.h"
#include "base/log.h"

namespace foveal::metal::simdgroup {
namespace {

class Forward final : public Plan {
 public:
  /// Only a compiled kernel knows how many threads its registers leave room for. If too few, it is planned again.
  Forward(const AttentionProblem& problem, DeviceState& state)
      : problem_(problem), state_(state), prefixes_(problem, state) {
    for (runtime::Limits limits = state.device().limits();;) {
      plan_ = plan_forward(problem, limits, forced_tiles());
      library_ =
          state.device().compile(source_of("backends/metal/families/simdgroup/kernels/forward.metal"), plan_.defines);
      limits.max_threads = library_->kernel("attention").max_threads();
      if (plan_.shape.threads() <= limits.max_threads) return;
    }
  }

  void launch() override {
    const Binder bind(state_, problem_.device);
    abi::AttentionParams params{};
    const TiledCall call(state_, problem_, plan_.shape, plan_, Tiling::queries, params);
    note_kernel(describe(problem_, plan_, call.launches()) + prefixes_.describe());
    std::vector shared = {runtime::Argument::of(params),
                          call.sequences(),
                          bind.input(params.sinks, problem_.sinks, {.heads = problem_.heads}),
                          call.partials(),
                          bind.output(params.out, problem_.out, query_sizes(problem_, problem_.dim_v)),
                          bind.output(params.lse, problem_.lse, query_sizes(problem_)),
                          bind.output(params.saved, problem_.saved, query_sizes(problem_, kSavedPerRow))};
    std::vector arguments = call.with_inputs(shared);
    shared = call.with_map(std::move(shared));
    if (problem_.paging) {
      for (const runtime::Argument& argument : prefixes_.launch(call, params)) {
        arguments.push_back(argument);
        shared.push_back(argument);
      }
    }
    if (problem_.chosen && mapped_functions(problem_).fault) arguments.push_back(runtime::Argument::of(state_.fault()));
    call.launch(*library_, "attention", arguments, "combine_splits", shared);
  }

 private:
  const AttentionProblem& problem_;
  DeviceState& state_;
  SharedPrefixes prefixes_;
  ForwardPlan plan_;
  std::shared_ptr<runtime::Library> library_;
};

}  // namespace

std::unique_ptr<Plan> compile_forward(const AttentionProblem& problem, DeviceState& state) {
  return std::make_unique<Forward>(problem, state);
}

}  // namespace foveal::metal::simdgroup
