// How much work a problem is, as far as a GPU plan can tell without reading its index tensors.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/numbers.h"
#include "problem/problem.h"

namespace foveal {

/// The (batch row, head) pairs, each of which has its own list of tiles. A packed batch counts as one row, and `pack`
/// query heads that share a tile count as one head.
inline int64_t count_batch_heads(const AttentionProblem& problem, int64_t pack) {
  return (problem.packed() ? 1 : problem.batch) * problem.heads / pack;
}

/// The tiles of one such pair. For a packed batch, the most that there can be.
inline int64_t tiles_per_head(const AttentionProblem& problem, int64_t pack, int tile_rows) {
  if (!problem.packed()) return ceil_div(problem.seq_q * pack, tile_rows);
  const int64_t sequences = std::min(problem.seq_q / std::max<int64_t>(problem.least_queries, 1), problem.batch + 2);
  return sequences + std::min(problem.seq_q, sequences * problem.most_queries) * pack / tile_rows;
}

/// Of a sequence, on average.
inline int64_t mean_queries(const AttentionProblem& problem) {
  return problem.seq_q / (problem.packed() ? std::max<int64_t>(problem.batch, 1) : 1);
}
inline int64_t mean_keys(const AttentionProblem& problem) {
  return problem.seq_k / (problem.cu_seqlens_k ? std::max<int64_t>(problem.batch, 1) : 1);
}

/// The most keys that a query is likely to see.
inline int64_t typical_keys(const AttentionProblem& problem) {
  const int64_t keys = mean_keys(problem);
  const int64_t chosen = problem.chosen ? problem.chosen->count * problem.chosen->block : keys;
  return std::min({keys, chosen, problem.window_left + problem.window_right + 1});
}

/// Calls `pass` with the sequences that have up to `few` queries, and then with any others.
template <class Pass>
void for_short_and_long(const AttentionProblem& problem, int64_t few, const Pass& pass) {
  AttentionProblem part = problem;
  part.most_queries = few;
  pass(part);
  if (problem.seq_q <= few) return;
  part.least_queries = few + 1;
  part.most_queries = kMaxLength;
  pass(part);
}

/// Calls `pass` with the problem, or for a paged one with each of its parts, since few queries are bound by reading the
/// keys.
template <class Pass>
void for_each_pass(const AttentionProblem& problem, int64_t few, const Pass& pass) {
  const bool one_prompt = problem.batch == 1 && problem.seq_q > few && !problem.deterministic;
  if (!problem.paging || one_prompt) return pass(problem);
  for_short_and_long(problem, few, pass);
}

inline bool is_pass_of_few_queries(const AttentionProblem& problem) {
  return problem.paging && problem.most_queries < kMaxLength;
}

/// The rows that a tile can expect to find in a sequence.
inline int64_t typical_rows(const AttentionProblem& problem, int64_t pack) {
  const int64_t sequences = problem.packed() ? std::max<int64_t>(problem.batch, 1) : 1;
  if (is_pass_of_few_queries(problem)) {
    // A batch that divides evenly is likely to be speculative decoding, and any other to have single queries.
    const int64_t each = problem.seq_q / sequences;
    const bool even = each * sequences == problem.seq_q && each <= problem.most_queries;
    return even && !problem.deterministic ? each * pack : pack;
  }
  if (problem.paging) return kMaxLength;
  // Packed sequences differ in length, and the long ones hold most of the work.
  const int64_t longest = std::max<int64_t>(problem.seq_q - sequences + 1, 1);
  return std::min(longest, 4 * ceil_div(problem.seq_q, sequences)) * pack;
}

}  // namespace foveal
