// The general family's kernel for precision="8bit".
#include "backends/cuda/common/eight_bit.h"

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/general/general.h"
#include "backends/cuda/general/kernels/params.h"

namespace foveal::cuda::general {
namespace {

constexpr int kWarps = 4;

EightBitDesign design_for(const AttentionProblem& problem) {
  const abi::BlockShape shape = block_shape(problem, 64);
  // Two row tiles a warp halve the reads of shared memory, if their outputs fit its registers.
  const int row_tiles = shape.dim_v <= 128 && shape.dim <= 192 ? 2 : 1;
  return {.shape = shape,
          .tile_rows = abi::kMmaRows * row_tiles * kWarps,
          .resident = 2,
          .integer_values = true,
          .costs = {.query = 600, .key = 1050, .call = 300'000, .padded_score = 0.78F}};
}

}  // namespace

Reason why_not_8bit(const Request& request) {
  // Elsewhere mma.sync is not the fastest way to the tensor cores, or int8 may be no faster than 16 bits.
  const int architecture = request.limits.architecture;
  if (architecture >= 90 && architecture < 120 && !request.forced) {
    return request.refuse("is not known to be faster on sm_", architecture);
  }
  return cuda::why_not_8bit(request, design_for(request.problem));
}

EightBitPlan plan_8bit(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/general/kernels/attention_8bit.cu");
  const EightBitDesign design = design_for(request.problem);
  EightBitPlan plan = start_8bit_plan(request, design);
  plan.source = &source;
  plan.threads = 32 * kWarps;
  plan.shared_bytes = 2 * design.shape.bytes() + plan.tile_rows * (design.shape.dim + 2 * sizeof(float)) + 128;
  plan.defines.add("WARPS", kWarps)
      .add("ROW_TILES", design.tile_rows / (abi::kMmaRows * kWarps))
      .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
  return plan;
}

void launch_8bit(Call& call, const AttentionProblem& problem, const EightBitPlan& plan) {
  const auto library = call.compile(*plan.source, plan.defines);
  abi::GeneralEightBitParams params = {make_8bit_params(call, problem, plan)};
  params.block_mask = build_block_mask(call, problem, plan, params, Reader::forward, plan.tile_rows);
  params.quantized = quantize(call, problem, plan);
  launch_with_functions(call, problem, library->kernel("attention"), launch_of(plan, {count_tiles(params)}), params);
}

}  // namespace foveal::cuda::general
