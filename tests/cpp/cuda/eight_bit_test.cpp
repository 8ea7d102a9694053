// The plans for precision="8bit".
#include <gmock/gmock.h>

#include "backends/cuda/families.h"
#include "problems.h"

namespace foveal::cuda {
namespace {

std::optional<EightBitPlan> plan_for(const AttentionProblem& problem, const runtime::Limits& limits = kH100,
                                     std::string_view family = {}) {
  return plan_8bit(problem, plan_attention(problem, limits), limits, {family});
}

AttentionProblem square(int64_t length, int64_t dim = 128) {
  return problem_of(DType::bfloat16, dim, dim, length, length);
}

std::string_view family_for(const runtime::Limits& limits) {
  const std::optional<EightBitPlan> plan = plan_for(square(8192), limits);
  return plan ? plan->family->name : "none";
}

TEST(CudaEightBitPlan, EachGpuTakesTheKernelThatIsKnownToGain) {
  EXPECT_EQ(family_for(kH100), "hopper");
  EXPECT_EQ(family_for(kA100), "general");
  EXPECT_EQ(family_for(kRtx4090), "general");
  EXPECT_EQ(family_for(gpu(100, 148, 227)), "none");
}

TEST(CudaEightBitPlan, OnlyCallsThatRepayTheRoundingTakeIt) {
  EXPECT_TRUE(plan_for(square(2048)));
  EXPECT_FALSE(plan_for(square(512)));
  EXPECT_FALSE(plan_for(problem_of(DType::bfloat16, 128, 128, 128, 65536)));
  AttentionProblem windowed = square(65536);
  windowed.window_left = windowed.window_right = 200;
  EXPECT_FALSE(plan_for(windowed));
  AttentionProblem uneven_waves = square(4096);  // 160 tiles for 132 SMs
  uneven_waves.batch = 1;
  uneven_waves.heads = uneven_waves.kv_heads = 5;
  EXPECT_FALSE(plan_for(uneven_waves));
  EXPECT_TRUE(plan_for(square(512), kH100, "hopper"));
}

TEST(CudaEightBitPlan, APackedBatchIsNotJudgedByItsBoundOnTiles) {
  AttentionProblem problem = paged(problem_of(DType::bfloat16, 128, 128, 4301, 12000), DType::bfloat16);
  problem.batch = 3;
  problem.heads = 8;
  problem.kv_heads = 2;
  problem.cu_seqlens_q.data = memory;
  if (problem.paging) problem.paging->blocks = 2000;
  EXPECT_FLOAT_EQ(plan_for(problem).value_or(EightBitPlan{}).tradeoff.score_gain, 1);
}

TEST(CudaEightBitPlan, EveryHeadSizeFitsEveryGpuInNoMoreMemoryThanKAndV) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (int dim = 8; dim <= 256; dim += 4) {
      for (const int dim_v : {dim, 64, 256}) {
        const AttentionProblem problem = problem_of(DType::float16, dim, dim_v, 1 << 17, (1 << 17) + 1);
        const std::optional<EightBitPlan> plan = plan_for(problem, limits);
        ASSERT_TRUE(plan || dim % 64 != 0 || dim_v != dim || dim == 192) << dim;
        if (!plan) continue;
        const abi::BlockShape& shape = plan->design.shape;
        ASSERT_LE(plan->shared_bytes, limits.group_memory) << dim << ' ' << dim_v;
        ASSERT_GE(plan->quantizing_teams * plan->quantizing_residents, 1);
        ASSERT_LE(static_cast<size_t>(plan->quantizing_teams) * shape.team_bytes(), limits.group_memory);
        ASSERT_LE(int64_t{plan->placement.most_blocks} * shape.bytes(),
                  2 * problem.batch * problem.seq_k * (dim + dim_v));
      }
    }
  }
}

TEST(CudaEightBitPlan, TheDeviceDecidesOnlyWhatTheHostCannot) {
  AttentionProblem problem = square(8192);
  ASSERT_TRUE(plan_for(problem));
  EXPECT_FALSE(plan_for(problem).value_or(EightBitPlan{}).device_decides);
  problem.key_end.data = memory;
  EXPECT_TRUE(plan_for(problem).value_or(EightBitPlan{}).device_decides);
}

}  // namespace
}  // namespace foveal::cuda
