#include "backends/gpu_common/token_plan.h"

#include <algorithm>
#include <bit>

#include "backends/gpu_common/kernels/token_params.h"
#include "base/numbers.h"

namespace foveal::gpu {
namespace {

constexpr int kWidestVector = 16;

bool allows_width(const TokenProblem& problem, int width) {
  const auto moves = [&](const std::optional<TensorView>& view) { return !view || can_vectorize(*view, width); };
  if (problem.tables && !(moves(problem.tables->cos) && moves(problem.tables->sin))) return false;
  return std::all_of(problem.streams.begin(), problem.streams.end(), [&](const HeadStream& stream) {
    return moves(stream.from) && moves(stream.to) && moves(stream.weight) && moves(stream.upstream) &&
           problem.span(stream) % width == 0 &&
           (!stream.cache || is_integer(stream.cache->format) || stream.cache->view.shape[4] % width == 0);
  });
}

int64_t count_tasks(const TokenProblem& problem, int heads_per_task) {
  int64_t tasks = 0;
  for (const HeadStream& stream : problem.streams) tasks += ceil_div(stream.heads(), heads_per_task);
  return tasks;
}

/// In the split layout a column of values runs along its page. Stores then fill their sectors only if a SIMD group has
/// many neighbouring tokens, and so few lanes for each. It then takes one head, whose part of a page it fills at once.
bool writes_prompt_by_column(const TokenProblem& problem) {
  constexpr int64_t kPrompt = 512;
  const auto by_column = [](const HeadStream& stream) { return stream.cache && stream.cache->view.strides[1] == 1; };
  return problem.tokens() >= kPrompt && !problem.writes_integers() && std::ranges::any_of(problem.streams, by_column);
}

}  // namespace

bool can_vectorize(const TensorView& view, int width) {
  const int size = size_of(view.dtype), last = view.rank - 1;
  auto starts = static_cast<int64_t>(reinterpret_cast<intptr_t>(view.data));
  for (int axis = 0; axis < last; ++axis) starts |= view.shape[axis] > 1 ? view.strides[axis] * size : 0;
  return width == 1 || (view.strides[last] == 1 && view.shape[last] % width == 0 &&
                        starts % std::min(width * size, kWidestVector) == 0);
}

TokenPlan plan_tokens(const TokenProblem& problem, bool backward) {
  TokenPlan plan;
  plan.width = kWidestVector / size_of(problem.leader().dtype);
  while (!allows_width(problem, plan.width)) plan.width /= 2;

  const bool integers = problem.writes_integers();
  bool norm = false, rotates = false;
  int mantissa = 0;
  int64_t units = 1;
  for (const HeadStream& stream : problem.streams) {
    units = std::max(units, ceil_div<int64_t>(stream.dim(), integers ? int{kGroupColumns} : 2 * plan.width));
    norm |= stream.weight.has_value();
    rotates |= stream.rotates;
    if (stream.cache && is_fp8(stream.cache->format)) mantissa = stream.cache->format == Format::fp8_e4m3 ? 3 : 2;
  }
  // A norm's rounding depends on the lanes, and must not on the number of tokens.
  const bool by_column = !norm && writes_prompt_by_column(problem);
  const int lanes = by_column ? 2 : abi::kSimdLanes;
  plan.lane_shift = std::bit_width(static_cast<unsigned>(std::min<int64_t>(units, lanes) - 1));
  plan.rounds = static_cast<int>(ceil_div(units, int64_t{lanes}));

  // A lane that takes more heads reloads the angles and weights less often, but enough lanes must be left to fill the
  // GPU.
  constexpr int kMostHeads = 16;
  constexpr int64_t kLeastLanes = 1 << 15;
  const int most = integers || by_column || (norm && plan.rounds > 1 && !backward) ? 1 : kMostHeads;
  while (plan.heads_per_task < most &&
         (problem.tokens() * count_tasks(problem, 2 * plan.heads_per_task)) << plan.lane_shift >= kLeastLanes) {
    plan.heads_per_task *= 2;
  }
  plan.tasks = count_tasks(problem, plan.heads_per_task);

  const int rotation = problem.pairing == Pairing::interleaved ? abi::kRotatesInterleaved : abi::kRotatesHalves;
  plan.defines.add("ELEMENT", static_cast<int>(problem.leader().dtype))
      .add("WIDTH", plan.width)
      .add("ROTATION", rotates ? rotation : abi::kNoRotation);
  if (integers) {
    const auto format = [](const HeadStream& stream) { return static_cast<int>(stream.cache.value().format); };
    plan.defines.add("KEY_FORMAT", format(problem.streams.front())).add("VALUE_FORMAT", format(problem.streams.back()));
    return plan;
  }
  if (!backward) plan.defines.add("NORM", norm).add("FP8_MANTISSA", mantissa);
  return plan;
}

}  // namespace foveal::gpu
