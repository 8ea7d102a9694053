#include "backends/cuda/precompile.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <stdexcept>
#include <thread>

#include "base/settings.h"

namespace foveal::cuda {
namespace {

/// With `tokens` queries in all, or if there are none with one for each sequence and no boundaries.
AttentionProblem reshaped(AttentionProblem problem, int64_t batch, std::optional<int64_t> tokens, int64_t keys) {
  for (const auto& [array, columns] : {std::pair{&problem.q, problem.dim}, {&problem.out, problem.dim_v}}) {
    // A call with one token does not say how far apart they lie.
    const int64_t given = problem.packed() ? array->row_stride : array->batch_stride;
    const int64_t stride = given != 0 ? given : problem.heads * columns;
    array->row_stride = tokens ? stride : 0;
    array->batch_stride = tokens ? 0 : stride;
  }
  problem.batch = batch;
  problem.seq_q = tokens.value_or(1);
  problem.seq_k = keys;
  problem.cu_seqlens_q = tokens ? problem.paging->seq_lens : Indices{};  // A rehearsal reads nothing.
  return problem;
}

/// Plans change at thresholds that lie a factor of two or more apart, and with whether the queries divide evenly.
template <class Visit>
void for_each_shape(const AttentionProblem& problem, const Visit& visit) {
  constexpr int64_t kMostTokens = 1 << 15;
  for (const int64_t keys : {256, 4096, 1 << 17}) {
    for (const int64_t batch : {1, 2, 256}) {
      visit(reshaped(problem, batch, std::nullopt, keys));
      for (int64_t tokens = batch; tokens <= kMostTokens; tokens *= 2) {
        visit(reshaped(problem, batch, tokens, keys));
        visit(reshaped(problem, batch, tokens + 1, keys));
      }
    }
  }
}

void compile_side_by_side(const Call& call, const std::vector<Rehearsal::Request>& requests) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < requests.size(); i = next++) call.compile(*requests[i].source, requests[i].defines);
  };
  const size_t threads = std::min<size_t>(requests.size(), std::max(std::thread::hardware_concurrency(), 1U));
  std::vector<std::future<void>> workers(threads);
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  // A kernel that fails to compile is an error only in a call that needs it, which will try again.
  for (const auto& worker : workers) worker.wait();
}

}  // namespace

bool is_new_configuration(Call& call, const AttentionProblem& problem, const Plan& plan) {
  if (!problem.paging || call.is_rehearsal() || whole_setting("FOVEAL_CUDA_PRECOMPILE", 0, 1) == 0) return false;
  // The plan's macros have the dtypes, the layouts and the options. They may also differ between shapes, which only
  // costs another rehearsal.
  const Paging& paging = *problem.paging;
  size_t digest = std::hash<std::string>()(plan.defines.text());
  for (const int64_t number : {problem.heads, problem.kv_heads, problem.dim, problem.dim_v, paging.page,
                               static_cast<int64_t>(paging.table.dtype), static_cast<int64_t>(paging.share_prefixes),
                               static_cast<int64_t>(problem.deterministic), static_cast<int64_t>(problem.precision)}) {
    digest = (digest ^ number) * constants::kSplitMixFirst;
  }
  return call.meets_for_first_time(digest);
}

void precompile(Call& call, const AttentionProblem& problem,
                const std::function<void(Call&, const AttentionProblem&)>& attend) {
  Rehearsal rehearsal;
  Call stand_in(call, rehearsal);
  for_each_shape(problem, [&](const AttentionProblem& shaped) {
    try {
      attend(stand_in, shaped);
    } catch (const std::invalid_argument&) {
      return;  // A call of this shape would be refused.
    }
  });
  compile_side_by_side(call, rehearsal.requests());
}

}  // namespace foveal::cuda
