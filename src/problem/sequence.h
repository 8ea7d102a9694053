// Reading a problem's index tensors, for back ends whose tensors are on the host.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "problem/problem.h"

namespace foveal {

/// Throws std::out_of_range if cu_seqlens, a key range, a q_offset, a length, a chosen key or a block that a query may
/// see is out of range.
void check_indices(std::string_view operation, const AttentionProblem& problem);

/// One batch row or one packed sequence. Its queries and keys are numbered from 0.
struct Sequence {
  int64_t batch;             ///< Its index along every batch stride, all of which but per_head's are 0 if packed
  int64_t first_q, first_k;  ///< The tensor rows of query 0 and key 0
  int64_t queries;
  int64_t key_start, key_end;  ///< The keys in use; none if key_start >= key_end
  int64_t offset;              ///< Query i sits on key i + offset.

  /// The keys that position leaves visible to `query` are first_key <= j < end_key.
  int64_t first_key(const AttentionProblem& problem, int64_t query) const {
    return std::max(key_start, query + offset - problem.window_left);
  }
  int64_t end_key(const AttentionProblem& problem, int64_t query) const {
    return std::min(key_end, query + offset + problem.window_right + 1);
  }
};

/// Together the sequences cover every query row once. A packed problem has two more than its batch, with no keys: the
/// rows before the first sequence and those after the last.
inline int64_t sequence_count(const AttentionProblem& problem) { return problem.batch + (problem.packed() ? 2 : 0); }

/// The indices must have passed check_indices.
Sequence sequence_at(const AttentionProblem& problem, int64_t index);

}  // namespace foveal
