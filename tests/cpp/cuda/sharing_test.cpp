// The plans for shared prefixes.
#include "backends/cuda/sharing.h"

#include <gmock/gmock.h>

#include "problems.h"

namespace foveal::cuda {
namespace {

AttentionProblem decodes(DType dtype = DType::bfloat16, int64_t dim = 128) {
  AttentionProblem p{
      .dtype = dtype, .batch = 64, .seq_q = 1, .seq_k = 8192, .heads = 32, .kv_heads = 8, .dim = dim, .dim_v = dim};
  p.q = p.k = p.v = p.out = contiguous(memory, dtype, 64, 16, 32, dim);
  p.paging = {.blocks = 9, .page = 16, .k = {.group = dim}, .v = {.group = dim}, .share_prefixes = true};
  p.most_queries = kFewQueries;
  return p;
}

std::optional<SharingPlan> sharing(const AttentionProblem& problem, const runtime::Limits& limits = kH100) {
  return plan_sharing(problem, plan_attention(problem, limits), limits);
}

std::string shared_kernel(const AttentionProblem& problem, const runtime::Limits& limits = kH100) {
  const auto plan = sharing(problem, limits);
  return plan ? std::string(plan->shared.family->name) : "none";
}

TEST(CudaSharing, SharedTilesTakeTheFastestKernelThatCanReadThem) {
  EXPECT_EQ(shared_kernel(decodes()), "paired");
  EXPECT_EQ(shared_kernel(decodes(DType::bfloat16, 256)), "grouped");
  EXPECT_EQ(shared_kernel(decodes(DType::float32)), "general");
  EXPECT_EQ(shared_kernel(decodes(), kA100), "general");
}

TEST(CudaSharing, NothingIsLookedForUnlessItIsAskedForAndCanBeThere) {
  AttentionProblem unasked = decodes(), alone = decodes(), windowed = decodes();
  unasked.paging->share_prefixes = false;
  alone.batch = 1;
  windowed.window_left = 127;
  windowed.window_right = 0;
  for (const AttentionProblem& problem : {unasked, alone, windowed}) EXPECT_EQ(shared_kernel(problem), "none");
}

TEST(CudaSharing, TheTwoKernelsDivideTheSmsOnlyWhereLaunchesOverlap) {
  const auto side_by_side = [](const runtime::Limits& limits) {
    const auto plan = sharing(decodes(), limits);
    return plan && plan->lists.params.side_by_side != 0;
  };
  EXPECT_TRUE(side_by_side(kH100));
  EXPECT_FALSE(side_by_side(kA100));
}

}  // namespace
}  // namespace foveal::cuda
