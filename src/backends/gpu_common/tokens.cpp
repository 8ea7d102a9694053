#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "backends/gpu_common/kernels/fault_params.h"
#include "backends/gpu_common/target.h"
#include "backends/gpu_common/token_plan.h"
#include "base/log.h"
#include "base/numbers.h"
#include "base/text.h"
#include "problem/overlap.h"

namespace foveal::gpu {
namespace {

using runtime::Argument;

/// The parameters and the arguments that both kernels start with.
class TokenLaunch {
 public:
  TokenLaunch(const TokenProblem& problem, Target& target, bool backward)
      : problem_(problem), target_(target), plan(plan_tokens(problem, backward)) {
    note_kernel(std::string(target.name())
                    .append(" tokens by ")
                    .append(std::to_string(plan.width))
                    .append(backward ? " backward" : ""));
    params.axes = problem.token_axes();
    std::copy_n(problem.leader().shape.begin(), params.axes, params.sizes);
    params.grid_tokens = params.tokens = static_cast<uint32_t>(problem.tokens());
    params.tasks = static_cast<uint32_t>(plan.tasks);
    params.heads_per_task = plan.heads_per_task;
    params.lane_shift = plan.lane_shift;
    params.rounds = plan.rounds;
    params.pairs = static_cast<int32_t>(problem.pairs());
    params.transposed = problem.transposed;
    params.eps = problem.eps;
    params.weight_offset = problem.weight_offset;
    params.page = 1;
    params.fault_tag = target.fault_tag(problem.fault_tag);
    for (abi::Stream& stream : params.streams) stream.first_task = params.tasks;

    const auto& tables = problem.tables;
    params.table_rows = tables ? static_cast<int32_t>(tables->cos.shape[0]) : 0;
    constexpr size_t kMostArguments = 18;
    arguments.reserve(kMostArguments);
    arguments.push_back(Argument::of(params));
    arguments.push_back(target.fault());
    arguments.push_back(target.bind(tables ? std::optional(tables->cos) : std::nullopt, params.cos));
    arguments.push_back(target.bind(tables ? std::optional(tables->sin) : std::nullopt, params.sin));
    arguments.push_back(target.bind(with_axes(problem.positions), params.positions));
  }

  /// Binds four buffers for each of the kernel's `declared` streams: input, output, weight, and cache scales or
  /// upstream gradient. An input or output whose `data` is null stands for `scratch`.
  void add_streams(size_t declared, const Argument& scratch = {}) {
    const auto bind = [&](const std::optional<TensorView>& view, abi::View& layout, bool written) {
      const Argument argument = target_.bind(view, layout, written);
      return view && view->data == nullptr ? scratch : argument;
    };
    uint32_t first_task = 0;
    for (size_t i = 0; i < problem_.streams.size(); ++i) {
      const HeadStream& stream = problem_.streams[i];
      abi::Stream& layout = params.streams[i];
      layout = {.heads = static_cast<int32_t>(stream.heads()),
                .dim = static_cast<int32_t>(stream.dim()),
                .span = static_cast<int32_t>(problem_.span(stream)),
                .rotates = stream.rotates,
                .first_task = first_task,
                .scale_argument = i > 0 && problem_.streams[i - 1].cache ? abi::kVScale : abi::kKScale,
                .inverse_dim = 1.0F / static_cast<float>(stream.dim())};
      first_task += ceil_div(layout.heads, plan.heads_per_task);
      arguments.push_back(bind(stream.from, layout.from, /*written=*/false));
      arguments.push_back(stream.cache ? bind_cache(*stream.cache, layout)
                                       : bind(stream.to, layout.to, /*written=*/true));
      arguments.push_back(target_.bind(stream.weight, layout.weight));
      arguments.push_back(stream.cache ? target_.bind(stream.cache->scales, layout.scales)
                                       : target_.bind(stream.upstream, layout.upstream));
    }
    arguments.insert(arguments.end(), 4 * (declared - problem_.streams.size()), target_.nothing());
  }

  void run(const runtime::Kernel& kernel) const {
    const int64_t simd_groups = ceil_div<int64_t>(params.grid_tokens, abi::kSimdLanes >> plan.lane_shift) * plan.tasks;
    if (simd_groups > kMaxCount) {
      throw std::invalid_argument(concat("a call on a GPU may have ", kMaxCount, " runs of heads, but ",
                                         problem_.leader(), " makes ", simd_groups));
    }
    target_.launch(kernel, ceil_div(simd_groups, abi::kGroupThreads / abi::kSimdLanes), arguments);
  }

 private:
  /// Appends a head axis and a column axis, so that Target::bind takes all the axes of an index tensor for token axes.
  static std::optional<TensorView> with_axes(std::optional<TensorView> view) {
    for (int i = 0; view && i < 2; ++i) view->shape.at(view->rank++) = 1;
    return view;
  }

  Argument bind_cache(const PagedCache& cache, abi::Stream& layout) {
    // Target::bind takes the cache's heads for a third token axis and its column groups for heads, which is put right
    // here.
    Argument argument = target_.bind(cache.view, layout.to, /*written=*/true);
    layout.group_stride = std::exchange(layout.to.head_stride, layout.to.token_strides[2]);
    layout.to.vectorized = can_vectorize(cache.view, plan.width);
    layout.group = static_cast<int32_t>(cache.view.shape[4]);
    layout.cached = 1;
    layout.scale = cache.scale;
    params.page = static_cast<uint32_t>(std::max<int64_t>(cache.page(), 1));
    return argument;
  }

  const TokenProblem& problem_;
  Target& target_;

 public:
  const TokenPlan plan;
  abi::TokenParams params{};
  std::vector<Argument> arguments;
};

/// Adds up a stream's rows of `terms` in two launches, each of which sums about the square root of their number.
void sum_weight_gradient(const TokenLaunch& launch, size_t stream, const TensorView& gradient, const Argument& terms,
                         const runtime::Kernel& kernel, Target& target) {
  const abi::TokenParams& p = launch.params;
  const uint32_t first = p.streams[stream].first_task * p.grid_tokens,
                 rows = p.streams[stream + 1].first_task * p.grid_tokens - first;
  const auto columns = static_cast<uint32_t>(gradient.shape[0]),
             each = static_cast<uint32_t>(std::ceil(std::sqrt(rows)));
  const uint32_t runs = ceil_div(rows, each);
  constexpr int64_t kSize = sizeof(float);
  const Argument partial = target.scratch(kSize * runs * columns);
  abi::ColumnSumParams params = {{.head_stride = kSize * columns, .column_stride = kSize}, first, rows, each, columns};
  target.launch(kernel, ceil_div<int64_t>(int64_t{runs} * columns, abi::kGroupThreads),
                std::array{Argument::of(params), terms, partial});
  params = {.first = 0, .rows = runs, .each = runs, .columns = columns};
  const Argument result = target.bind(gradient, params.result, /*written=*/true);
  target.launch(kernel, ceil_div<int64_t>(columns, abi::kGroupThreads),
                std::array{Argument::of(params), partial, result});
}

/// One launch, for a problem whose streams all go to integer caches, or none.
void launch_tokens(const TokenProblem& problem, Target& target, const Argument& scratch = {}) {
  const bool integers = problem.writes_integers();
  TokenLaunch launch(problem, target, /*backward=*/false);
  launch.params.slot_count = problem.slots ? static_cast<uint32_t>(problem.slots->shape[0]) : 0;
  launch.params.slot_limit = static_cast<uint32_t>(problem.slot_limit);
  launch.arguments.push_back(target.bind(problem.slots, launch.params.slots));
  launch.add_streams(integers ? 2 : int{abi::kStreams}, scratch);
  const auto library = target.compile(integers ? Program::integer_tokens : Program::tokens, launch.plan.defines);
  launch.run(library->kernel(integers ? "encode_tokens" : "rewrite_tokens"));
}

/// The norm and the rotary embedding divide a head among lanes otherwise than the integer formats do. So the fused call
/// first leaves its new keys in scratch memory.
void rewrite_and_encode(const TokenProblem& problem, Target& target) {
  TokenProblem rewriting = problem, encoding = problem;
  rewriting.streams.pop_back();
  std::erase_if(encoding.streams, [](const HeadStream& stream) { return !stream.cache; });
  HeadStream& keys = rewriting.streams.back();
  const TensorView staged(nullptr, keys.from.dtype, std::span(keys.from.shape).first(keys.from.rank), {},
                          keys.from.device);
  encoding.streams.front() = {.from = staged, .cache = std::exchange(keys.cache, std::nullopt)};
  keys.to = staged;
  const Argument scratch = target.scratch(count_of(staged) * size_of(staged.dtype));
  launch_tokens(rewriting, target, scratch);
  launch_tokens(encoding, target, scratch);
}

}  // namespace

void rewrite_tokens(const TokenProblem& problem, Target& target) {
  if (problem.writes_integers() && problem.tables) return rewrite_and_encode(problem, target);
  launch_tokens(problem, target);
}

void norm_backward(const NormBackwardProblem& problem, Target& target) {
  constexpr int64_t kMostLanes = 1 << 18;
  TokenLaunch launch(problem, target, /*backward=*/true);
  const int64_t tasks = launch.plan.tasks;
  const int64_t grid_tokens = std::clamp<int64_t>((kMostLanes >> launch.plan.lane_shift) / tasks, 1, problem.tokens());
  // Each lane then takes the same number of tokens, or one fewer.
  launch.params.grid_tokens =
      static_cast<uint32_t>(ceil_div(problem.tokens(), ceil_div(problem.tokens(), grid_tokens)));
  const Argument terms = target.scratch(sizeof(float) * tasks * launch.params.grid_tokens * problem.streams[0].dim());
  launch.arguments.push_back(terms);
  launch.add_streams(2);
  const auto library = target.compile(Program::norm_backward, launch.plan.defines);
  launch.run(library->kernel("norm_backward"));
  for (size_t i = 0; i < problem.streams.size(); ++i) {
    if (const auto& gradient = problem.streams[i].grad_weight) {
      sum_weight_gradient(launch, i, *gradient, terms, library->kernel("sum_columns"), target);
    }
  }
}

}  // namespace foveal::gpu
