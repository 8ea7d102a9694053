#include "backends/cuda/families.h"

#include <algorithm>
#include <array>
#include <set>
#include <stdexcept>

#include "backends/cuda/chosen/chosen.h"
#include "base/log.h"

namespace foveal::cuda {

// The list, in order of preference. The last takes every problem.
extern const Family kHopperFamily, kDecodeFamily, kGroupedFamily, kGeneralFamily;
constexpr std::array kFamilies = {&kHopperFamily, &kDecodeFamily, &kGroupedFamily, &kGeneralFamily};

namespace {

void check_forced(std::string_view forced) {
  if (std::ranges::count(kFamilies, forced, &Family::forced_by) > 0) return;
  std::set<std::string_view> values;
  for (const Family* family : kFamilies) values.insert(family->forced_by);
  std::string choices;
  for (const std::string_view value : values) choices += concat(choices.empty() ? "" : " or ", value);
  throw std::invalid_argument(concat("FOVEAL_CUDA_FAMILY must be ", choices, ", but is \"", forced, "\""));
}

/// The first family that has such `kernels`, is allowed, and takes the request. Null if there is none.
template <class Kernels>
const Family* first_to_take(Kernels Family::*kernels, Request& request, std::string_view forced) {
  request.forced = !forced.empty();
  for (const Family* family : kFamilies) {
    const auto why_not = (family->*kernels).why_not;
    if (why_not != nullptr && (forced.empty() || family->forced_by == forced) && !why_not(request)) return family;
  }
  return nullptr;
}

template <class Kernels>
void log_passed_over(Kernels Family::*kernels, Request request, std::string_view forced, const Family* chosen,
                     std::string_view suffix = {}) {
  request.explains = true;
  for (const Family* family : kFamilies) {
    if (family == chosen) return;
    const auto why_not = (family->*kernels).why_not;
    if (why_not == nullptr) continue;
    const bool allowed = forced.empty() || family->forced_by == forced;
    const Reason reason = allowed ? why_not(request) : concat("FOVEAL_CUDA_FAMILY is ", forced);
    log(concat("passed over cuda ", family->name, suffix, ": ", reason.value_or("")));
  }
}

template <class Kernels>
[[noreturn]] void refuse_forced(Kernels Family::*kernels, Request request, std::string_view forced) {
  request.explains = true;
  Reason reason;
  for (const Family* family : kFamilies) {
    const auto why_not = (family->*kernels).why_not;
    if (why_not != nullptr && family->forced_by == forced) reason = why_not(request);
  }
  throw std::invalid_argument(
      concat("FOVEAL_CUDA_FAMILY is ", forced, ", which ", reason.value_or("has no kernel for this pass")));
}

template <class Kernels>
const Family& choose_family(Kernels Family::*kernels, Request& request, std::string_view forced, bool quiet = false) {
  if (!forced.empty()) check_forced(forced);
  const Family* family = first_to_take(kernels, request, forced);
  // Nearly every paged batch has a pass for its decodes, so a family for prefill could not be forced without this.
  // Likewise its 8-bit kernel, which takes problems that its other one does not.
  if (family == nullptr &&
      (is_pass_of_few_queries(request.problem) || request.problem.precision == Precision::eight_bit)) {
    forced = {};
    family = first_to_take(kernels, request, forced);
  }
  if (family == nullptr) refuse_forced(kernels, request, forced);
  if (family != kFamilies.front() && !quiet && logging()) log_passed_over(kernels, request, forced, family);
  return *family;
}

}  // namespace

Plan plan_attention(const AttentionProblem& problem, const runtime::Limits& limits, const Overrides& overrides) {
  Request request = {problem, limits, overrides.tiles};
  const Family& family = choose_family(&Family::forward, request, overrides.family, overrides.quiet);
  Plan plan = family.forward.plan(request);
  plan.family = &family;
  return plan;
}

std::optional<EightBitPlan> plan_8bit(const AttentionProblem& problem, const Plan& usual, const runtime::Limits& limits,
                                      const Overrides& overrides) {
  const bool logs = !overrides.quiet && logging();
  Request request = {problem, limits, overrides.tiles};
  const Family* family = first_to_take(&Family::eight_bit, request, overrides.family);
  if (logs) log_passed_over(&Family::eight_bit, request, overrides.family, family, " 8bit");
  if (family == nullptr) return std::nullopt;
  EightBitPlan plan = family->eight_bit.plan(request);
  const int64_t tiles = count_tiles(problem, plan.design);
  if (!request.forced && (usual.splits > 1 || usual.stream_k_ctas > 0) && tiles < limits.processors * plan.resident) {
    if (logs) log(concat("passed over cuda ", family->name, " 8bit: has no split-KV, which ", tiles, " tiles need"));
    return std::nullopt;
  }
  plan.family = family;
  return plan;
}

BackwardPlan plan_backward(const BackwardProblem& problem, const runtime::Limits& limits, std::string_view family) {
  const auto plan_pass = [&](const Family& chosen, Family::Backward Family::*kernels, Side side) {
    Pass pass = (chosen.*kernels).plan(problem, limits, side);
    pass.family = &chosen;
    return pass;
  };
  if (problem.chosen) return {.keys = plan_over_chosen_keys(problem, limits, family)};
  Request request = {problem, limits};
  const Family& chosen = choose_family(&Family::backward, request, family);
  BackwardPlan plan{.keys = plan_pass(chosen, &Family::backward, Side::keys)};
  complete_pass(problem, plan.keys);
  if (!plan.keys.adds_dq)
    complete_pass(problem, plan.queries.emplace(plan_pass(chosen, &Family::backward, Side::queries)));
  if (problem.grad_mask) {
    plan.mask = plan_pass(choose_family(&Family::mask_gradient, request, {}), &Family::mask_gradient, Side::queries);
  }
  return plan;
}

std::string describe(const AttentionProblem& problem, const Plan& plan) {
  // Every call passes here, so this does without concat's stream.
  constexpr size_t kUsualLength = 64;
  const Family& family = *plan.family;
  std::string text;
  text.reserve(kUsualLength);
  text.append("cuda ").append(family.forced_by).append(" ").append(name_of(problem.dtype)).append(" ");
  text.append(std::to_string(plan.tile_rows)).append("x").append(std::to_string(plan.tile_keys));
  if (family.name != family.forced_by) text.append(" ").append(family.name);
  if (plan.splits > 1) text.append(" in ").append(std::to_string(plan.splits)).append(" splits");
  if (plan.stream_k_ctas > 0) text.append(" stream-K");
  if (problem.chosen && family.name != "chosen") text.append(" chosen");
  if (problem.paging) text.append(" paged");
  if (problem.out.dtype != problem.dtype) text.append(" from float32");
  return text;
}

std::string describe(const BackwardProblem& problem, const BackwardPlan& plan) {
  return describe(problem, plan.keys)
      .append(plan.keys.heads_apart ? " by query heads" : "")
      .append(plan.queries         ? " two-pass backward"
              : plan.keys.paired   ? " paired backward"
              : plan.keys.all_keys ? " fused backward"
                                   : " backward");
}

}  // namespace foveal::cuda
