// GPUs and problems to plan for. Their arrays are never read.
#pragma once

#include "backends/cuda/common/plan.h"
#include "problem/layout.h"

namespace foveal::cuda {

constexpr runtime::Limits gpu(int architecture, int processors, size_t kibibytes) {
  return {.group_memory = kibibytes << 10,
          .architecture = architecture,
          .processors = processors,
          .processor_memory = (kibibytes + 1) << 10};
}

constexpr runtime::Limits kH100 = gpu(90, 132, 227), kA100 = gpu(80, 108, 163), kRtx4090 = gpu(89, 128, 99);
alignas(16) inline char memory[32];

inline AttentionProblem problem_of(DType dtype, int64_t dim, int64_t dim_v, int64_t seq_q = 4096,
                                   int64_t seq_k = 4096) {
  AttentionProblem p{.dtype = dtype,
                     .batch = 2,
                     .seq_q = seq_q,
                     .seq_k = seq_k,
                     .heads = 32,
                     .kv_heads = 8,
                     .dim = dim,
                     .dim_v = dim_v};
  p.q = p.k = contiguous(memory, dtype, 2, seq_k, 32, round_up(dim, 8));
  p.v = p.out = contiguous(memory, dtype, 2, seq_k, 32, round_up(dim_v, 8));
  return p;
}

inline AttentionProblem paged(AttentionProblem p, DType stored, int64_t page = 16) {
  p.k.dtype = p.v.dtype = stored;
  p.paging = {.blocks = 9, .page = page, .k = {.group = p.dim}, .v = {.group = p.dim_v}};
  if (p.seq_q <= kFewQueries) p.most_queries = kFewQueries;
  return p;
}

}  // namespace foveal::cuda
