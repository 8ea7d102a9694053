#include "backends/cuda/common/rotation.h"

#include <algorithm>

#include "backends/cuda/common/family.h"
#include "backends/cuda/common/to_abi.h"
#include "backends/gpu_common/prefix_plan.h"
#include "problem/layout.h"

namespace foveal::cuda {

extern const Family kDecodeFamily;

namespace {

/// `columns` are the caller's.
void launch(Call& call, const char* kernel, const AttentionProblem& problem, const Strided& from, const Strided& to,
            int64_t columns) {
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/rotation.cu");
  constexpr uint64_t kMostThreads = 256, kVector = 8;
  const uint64_t tokens = (problem.packed() ? 1 : problem.batch) * problem.seq_q;
  const uint64_t vectors = problem.heads * round_up(columns, gpu::kGroupColumns) / kVector;
  const uint64_t threads = std::min(round_up(vectors, 32), kMostThreads);
  const abi::RotationParams params = {.from = to_abi(from),
                                      .to = to_abi(to),
                                      .rows = static_cast<abi::u32>(problem.seq_q),
                                      .heads = static_cast<abi::u32>(problem.heads),
                                      .columns = static_cast<int>(columns)};
  runtime::Defines defines;
  defines.add("ELEMENT", static_cast<int>(problem.dtype));
  call.launch(call.compile(source, defines)->kernel(kernel), {{tokens, ceil_div(vectors, threads)}, {threads}}, params);
}

}  // namespace

bool can_rotate_in_kernel(const AttentionProblem& problem, const runtime::Limits& limits) {
  // The two ways round differently, and the choice depends on the batch.
  bool can = !problem.deterministic;
  for_each_pass(problem, kFewQueries, [&](const AttentionProblem& pass) {
    can = can && !gpu::may_share_prefixes(pass) && !kDecodeFamily.forward.why_not({pass, limits, forced_tiles()});
  });
  return can;
}

void rotate_in_kernel(const AttentionProblem& problem, Plan& plan) {
  plan.defines.add("QUERY", static_cast<int>(problem.dtype));
}

AttentionProblem rotate_queries(Call& call, const AttentionProblem& problem) {
  const int64_t batch = problem.packed() ? 1 : problem.batch;
  const auto allocate = [&](int64_t columns) {
    void* data = call.scratch<uint16_t>(batch * problem.seq_q * problem.heads * columns);
    return contiguous(data, DType::bfloat16, batch, problem.seq_q, problem.heads, columns);
  };
  AttentionProblem rotated = problem;
  rotated.dtype = DType::bfloat16;
  rotated.dim = rotated.paging->k.group = round_up(problem.dim, gpu::kGroupColumns);
  rotated.dim_v = rotated.paging->v.group = round_up(problem.dim_v, gpu::kGroupColumns);
  rotated.q = allocate(rotated.dim);
  rotated.out = allocate(rotated.dim_v);
  launch(call, "rotate_queries", problem, problem.q, rotated.q, problem.dim);
  return rotated;
}

void restore_output(Call& call, const AttentionProblem& problem, const AttentionProblem& rotated) {
  launch(call, "restore_output", problem, rotated.out, problem.out, problem.dim_v);
}

}  // namespace foveal::cuda
