// The Hopper family's kernel for precision="8bit".
#include "backends/cuda/common/eight_bit.h"

#include <algorithm>

#include "backends/cuda/common/block_mask.h"
#include "backends/cuda/common/functions.h"
#include "backends/cuda/common/tensor_map.h"
#include "backends/cuda/common/tiled_launch.h"
#include "backends/cuda/hopper/hopper.h"

namespace foveal::cuda::hopper {
namespace {

constexpr int kGroups = 2, kTileRows = kGroups * kGroupRows;

bool is_narrow(const AttentionProblem& problem) { return std::max(problem.dim, problem.dim_v) <= 128; }

EightBitDesign design_for(const AttentionProblem& problem) {
  // Longer blocks cost less for each score, but wide heads have no registers for them, and a mask fewer to skip.
  const bool masked = has_mask_function(problem), is_long = is_narrow(problem) && !masked;
  constexpr EightBitCosts kCosts = {.query = 600, .key = 850, .call = 340'000, .padded_score = 0.6F};
  constexpr EightBitCosts kMaskedCosts = {.query = 900, .key = 1100, .call = 500'000, .padded_score = 0.7F};
  return {.shape = block_shape(problem, is_long ? 256 : 128),
          .tile_rows = kTileRows,
          .overlaps = true,
          .costs = masked ? kMaskedCosts : kCosts};
}

}  // namespace

Reason why_not_8bit(const Request& request) {
  const int architecture = request.limits.architecture;
  if (architecture != 90) return request.refuse("needs sm_90, but the device is sm_", architecture);
  return cuda::why_not_8bit(request, design_for(request.problem));
}

EightBitPlan plan_8bit(const Request& request) {
  static const runtime::Source source = embedded_source("backends/cuda/hopper/kernels/eight_bit/attention.cu");
  const AttentionProblem& problem = request.problem;
  EightBitPlan plan = start_8bit_plan(request, design_for(problem));
  // See kernels/eight_bit/layout.cuh.
  constexpr size_t kMessages = 3072, kMostStages = 4;
  const abi::BlockShape& shape = plan.design.shape;
  const bool maps_queries = can_map(problem.q, problem.dim);
  const size_t fixed = size_t{kTileRows} * shape.dim * (is_narrow(problem) && maps_queries ? 3 : 1) + kMessages;
  const size_t stage = shape.keys * (shape.dim + shape.dim_v + 8) + 1024;
  const size_t stages = std::min(kMostStages, (request.limits.group_memory - fixed) / stage);
  plan.source = &source;
  plan.threads = 128 * (kGroups + 1);
  plan.shared_bytes = fixed + stages * stage;
  plan.defines.add("GROUPS", kGroups)
      .add("MAPS_QUERIES", maps_queries)
      .add("TILE_UNIT", kTileRows)
      .add("STAGES", static_cast<int>(stages))
      .add("SHARED_BYTES", static_cast<int>(plan.shared_bytes));
  return plan;
}

void launch_8bit(Call& call, const AttentionProblem& problem, const EightBitPlan& plan) {
  const auto library = call.compile(*plan.source, plan.defines);
  abi::HopperEightBitParams params = {{make_8bit_params(call, problem, plan)}};
  runtime::Launch launch = persistent_launch(call, plan, params, params.counter);
  params.block_mask = build_block_mask(call, problem, plan, params, Reader::forward, kTileRows);
  params.schedule = make_schedule(call, problem, plan, params, launch.groups.x);
  params.quantized = quantize(call, problem, plan);
  launch.overlaps = true;
  const TensorMap q =
      can_map(problem.q, problem.dim) ? make_tensor_map(problem.q, problem.dim, kGroupRows) : TensorMap{};
  launch_with_functions(call, problem, library->kernel("attention"), launch, params, q);
}

}  // namespace foveal::cuda::hopper
