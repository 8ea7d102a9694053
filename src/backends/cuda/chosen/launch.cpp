#include "backends/cuda/chosen/chosen.h"
#include "backends/cuda/chosen/kernels/params.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/key_lists.h"
#include "backends/cuda/common/sum_parts.h"
#include "backends/cuda/common/tiled_launch.h"
#include "problem/layout.h"

namespace foveal::cuda {
namespace {

using abi::u32;

u32* zeros(Call& call, const AttentionProblem& problem, int64_t rows, int64_t columns) {
  u32* words = call.scratch<u32>(rows * columns);
  clear(call, {problem.device, contiguous(words, DType::float32, 1, rows, 1, columns), 1, rows, 1, columns});
  return words;
}

void launch_pass(Call& call, const BackwardProblem& problem, const Pass& pass, const abi::PassParams& common) {
  const abi::KeyLists lists = list_keys(call, problem, pass, common.view);
  const int64_t batch = problem.packed() ? 1 : problem.batch;
  const auto rows = static_cast<uint64_t>(batch * problem.seq_k * problem.kv_heads);
  const bool wgmma = pass.family == &kChosenHopperFamily;
  const u32 columns = pad_columns(problem.dim, wgmma), columns_v = pad_columns(problem.dim_v, wgmma);
  const uint64_t tiles = count_tiles(common.view);
  u32* marks = zeros(call, problem, batch * lists.heads, problem.seq_k);
  const abi::KeySums sums = {call.scratch<float>(rows * (columns + columns_v)), marks,
                             static_cast<u32>(problem.kv_heads), columns, columns_v};

  static const runtime::Source source = embedded_source("backends/cuda/chosen/kernels/key_sums.cu");
  const auto helpers =
      call.compile(source, key_list_defines(problem, pass).add("ELEMENT", static_cast<int>(problem.dtype)));
  const abi::KeySumParams summing = {common.view, lists, sums, to_abi(problem.grad_k), to_abi(problem.grad_v), rows};
  const runtime::Launch for_each_row = {{ceil_div<uint64_t>(rows, abi::kKeySumThreads / 32)}, {abi::kKeySumThreads}};
  if (rows > 0) {
    call.launch(helpers->kernel("mark_keys"), {{tiles / problem.kv_heads * lists.heads}, {abi::kKeySumThreads}},
                summing);
    call.launch(helpers->kernel("clear_sums"), for_each_row, summing);
  }
  u32* progress = problem.deterministic ? zeros(call, problem, 1, static_cast<int64_t>(tiles) + 1) : nullptr;
  launch_with_functions(call, problem, call.compile(*pass.source, pass.defines)->kernel("backward_pass"),
                        launch_of(pass, {tiles}),
                        abi::ScatterParams{common, lists, sums, progress, to_abi(problem.grad_mask)});
  if (rows > 0) call.launch(helpers->kernel("finish_sums"), for_each_row, summing);
}

}  // namespace

const Family kChosenHopperFamily = {.name = "chosen", .forced_by = "hopper", .backward = {.launch = launch_pass}};
const Family kChosenGeneralFamily = {.name = "chosen", .forced_by = "general", .backward = {.launch = launch_pass}};

}  // namespace foveal::cuda
