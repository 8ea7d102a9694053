#include "backends/cuda/common/plan.h"

#include <algorithm>

#include "problem/layout.h"

namespace foveal::cuda {

bool is_decoding(const AttentionProblem& problem) {
  // A packed batch may hide one long prompt among many single tokens, so only its total can rule that out.
  return problem.seq_q <= (problem.packed() ? std::max(kFewQueries, problem.batch + kFewQueries / 2) : kFewQueries);
}

bool has_many_scores(const AttentionProblem& problem) {
  constexpr int64_t kMany = 1 << 22;
  return count_batch_heads(problem, 1) * problem.seq_q >= kMany / std::max<int64_t>(typical_keys(problem), 1);
}

bool should_round_to_half(const AttentionProblem& problem) {
  // Rounding reads all the keys once more, which costs more than it saves few queries, or those that choose few keys.
  return problem.precision == Precision::half && problem.dtype == DType::float32 && !is_decoding(problem) &&
         problem.seq_k > 0 && !problem.paging && !problem.chosen;
}

bool repays_short_pass(const AttentionProblem& problem, const runtime::Limits& limits) {
  constexpr int64_t kLeastRows = 1 << 16;  // that repay two more launches
  AttentionProblem pass = problem;
  pass.most_queries = kFewQueries;
  return problem.packed() && has_many_short_rows(pass, limits) && !is_decoding(problem) &&
         mean_queries(problem) <= kFewQueries &&
         mean_queries(problem) * problem.heads <= 2 * kGroupRows * problem.kv_heads &&
         problem.dim + problem.dim_v <= kNarrowColumns && problem.seq_q * problem.heads >= kLeastRows;
}

int count_residents(const Plan& plan, const runtime::Limits& limits, size_t static_bytes, int registers) {
  constexpr int kQuarters = 4, kRegistersInQuarter = 16384;  // A warp lies in one quarter of its SM.
  const int warps = kQuarters * (kRegistersInQuarter / (32 * std::min(registers, kMostRegisters)));
  const int most = limits.architecture == 80 || limits.architecture == 90 ? 32 : 16;
  return std::min({most, 32 * warps / plan.threads,
                   static_cast<int>(limits.processor_memory / (plan.shared_bytes + static_bytes + kReservedShared))});
}

bool inputs_are_aligned(const AttentionProblem& problem) {
  return rows_are_aligned(problem.q, problem.dim, 16) &&
         (problem.paging ||
          (rows_are_aligned(problem.k, problem.dim, 16) && rows_are_aligned(problem.v, problem.dim_v, 16)));
}

bool can_store_pairs(const Strided& array, int64_t columns) {
  return columns % 2 == 0 && rows_are_aligned(array, columns, 2 * size_of(array.dtype));
}

}  // namespace foveal::cuda
