#include "backends/cuda/common/rotation.h"

#include "backends/cuda/common/to_abi.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

/// `columns` are the caller's.
void launch(Call& call, const char* kernel, const AttentionProblem& problem, const Strided& from, const Strided& to,
            int64_t columns) {
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/rotation.cu");
  constexpr uint64_t kThreads = 64;
  const int64_t rows = (problem.packed() ? 1 : problem.batch) * problem.seq_q;
  const abi::RotationParams params = {
      .from = to_abi(from),
      .to = to_abi(to),
      .groups = static_cast<abi::u64>(rows * problem.heads * gpu::count_groups(static_cast<int>(columns))),
      .rows = static_cast<abi::u32>(problem.seq_q),
      .heads = static_cast<abi::u32>(problem.heads),
      .columns = static_cast<int>(columns)};
  runtime::Defines defines;
  defines.add("ELEMENT", static_cast<int>(problem.dtype));
  call.launch(call.compile(source, defines)->kernel(kernel), {{ceil_div(params.groups, kThreads)}, {kThreads}}, params);
}

}  // namespace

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
