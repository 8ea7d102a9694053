// Problems for the Metal plans, which read no memory.
#pragma once

#include "backends/metal/families/simdgroup/plan/backward.h"

namespace foveal::metal::simdgroup {

constexpr runtime::Limits kApple = {.max_threads = 1024, .group_memory = 32768, .simd_width = 32};

struct ProblemSizes {
  int64_t batch = 1, seq_q = 1024, seq_k = 1024, heads = 32, kv_heads = 32, dim = 128, dim_v = dim;
};

/// Contiguous, at address 0.
inline AttentionProblem problem_of(const ProblemSizes& s, DType dtype = DType::float16) {
  const auto array = [&](int64_t rows, int64_t heads, int64_t columns) {
    return Strided{nullptr, dtype, rows * heads * columns, heads * columns, columns, 1};
  };
  return {.dtype = dtype,
          .batch = s.batch,
          .seq_q = s.seq_q,
          .seq_k = s.seq_k,
          .heads = s.heads,
          .kv_heads = s.kv_heads,
          .dim = s.dim,
          .dim_v = s.dim_v,
          .q = array(s.seq_q, s.heads, s.dim),
          .k = array(s.seq_k, s.kv_heads, s.dim),
          .v = array(s.seq_k, s.kv_heads, s.dim_v),
          .out = array(s.seq_q, s.heads, s.dim_v)};
}

inline BackwardProblem backward_of(const ProblemSizes& s, DType dtype = DType::float16) {
  const AttentionProblem forward = problem_of(s, dtype);
  return {forward, forward.out, {}, forward.q, forward.k, forward.v};
}

/// `seq_k` is what the table has room for, and the cache has room for `slots` in all.
inline AttentionProblem paged_of(const ProblemSizes& s, int64_t slots, DType dtype = DType::float16) {
  constexpr int64_t kPage = 16;
  AttentionProblem problem = problem_of(s, dtype);
  problem.paging = {.blocks = slots / kPage,
                    .page = kPage,
                    .k = {kPage * problem.k.row_stride, s.dim},
                    .v = {kPage * problem.v.row_stride, s.dim_v}};
  if (s.seq_q == 1) problem.most_queries = 16;
  return problem;
}

/// At the usual budget, and with no lengths read.
inline Launches launches_of(const Schedule& schedule) {
  return cut_into_launches(schedule, longest_lengths(schedule), 0x1p35);
}

}  // namespace foveal::metal::simdgroup
