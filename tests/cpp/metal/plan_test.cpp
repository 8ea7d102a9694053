// The Metal plans: what they pick fits, for every head size and for small devices too.
#include <gmock/gmock.h>

#include <algorithm>
#include <stdexcept>

#include "backends/metal/families/simdgroup/plan/shared_tiles.h"
#include "base/text.h"
#include "support/metal_problems.h"

namespace foveal::metal::simdgroup {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::string plan_for(const AttentionProblem& problem, std::optional<Tiles> tiles = {}) {
  const ForwardPlan plan = plan_forward(problem, kApple, tiles);
  return describe(problem, plan, launches_of(plan));
}

template <class AnyPlan>
bool fits(const AnyPlan& plan, const runtime::Limits& limits) {
  return plan.shape.threads() <= limits.max_threads && plan.group_memory <= limits.group_memory &&
         plan.live_floats <= 100;
}

TEST(MetalPlan, EveryHeadSizeFitsAndSharesKeysAmong32Queries) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (int64_t dim = 1; dim <= kMaxHeadDim; ++dim) {
      for (const int64_t dim_v : {dim, kMaxHeadDim + 1 - dim, kMaxHeadDim}) {
        for (const int64_t seq_q : {1, 12, 1024}) {
          const ForwardPlan plan =
              plan_forward(problem_of({.seq_q = seq_q, .dim = dim, .dim_v = dim_v}, dtype), kApple);
          ASSERT_TRUE(fits(plan, kApple)) << plan.defines.spell();
          ASSERT_GE(plan.shape.rows(), std::min<int64_t>(seq_q, 32)) << plan.defines.spell();
        }
      }
    }
  }
}

TEST(MetalPlan, FitsSmallerLimits) {
  for (const runtime::Limits limits : {runtime::Limits{896, 32768}, {384, 32768}, {256, 32768}, {1024, 20480}}) {
    for (int64_t dim = 1; dim <= kMaxHeadDim; ++dim) {
      const ForwardPlan plan = plan_forward(problem_of({.dim = dim}, DType::float32), limits);
      ASSERT_TRUE(fits(plan, limits)) << plan.defines.spell();
    }
  }
}

TEST(MetalPlan, SaysWhenNothingFits) {
  const auto plan = [] { plan_forward(problem_of({.dim = 576}), {.max_threads = 64, .group_memory = 32768}); };
  EXPECT_THAT(plan,
              ThrowsMessage<std::runtime_error>(HasSubstr("at dim 576 and dim_v 576 no tiles fit in 64 threads")));
}

TEST(MetalPlan, UsualShapes) {
  EXPECT_EQ(plan_for(problem_of({.dim = 64})), "metal float16 32x32");
  EXPECT_EQ(plan_for(problem_of({.dim = 128})), "metal float16 32x32");
  EXPECT_EQ(plan_for(problem_of({.dim = 128}, DType::float32)), "metal float32 32x16");
  EXPECT_EQ(plan_for(problem_of({.dim = 256}, DType::bfloat16)), "metal bfloat16 32x32, 2 head slices");
  AttentionProblem vision = problem_of({.batch = 8, .seq_q = 197, .seq_k = 197, .dim = 64}, DType::float32);
  vision.precision = Precision::half;
  EXPECT_EQ(plan_for(vision), "metal float16 32x32 from float32");
}

TEST(MetalPlan, DecodingSharesKeysAmongHeadsAndSplitsThem) {
  const ForwardPlan plan = plan_forward(problem_of({.seq_q = 1, .seq_k = 8192, .kv_heads = 8}), kApple);
  EXPECT_EQ(plan.tiles, 8);
  EXPECT_EQ(launches_of(plan).most_splits, 32);
  EXPECT_EQ(plan.shape.threads(), 128);
}

TEST(MetalPlan, LongFloat32RowsAreSummedInTwoLevels) {
  const ProblemSizes s = {.seq_q = 20000, .seq_k = 65536};
  EXPECT_EQ(launches_of(plan_forward(problem_of(s, DType::float32), kApple)).most_splits, 32);
  EXPECT_EQ(launches_of(plan_forward(problem_of(s, DType::float16), kApple)).most_splits, 4);
}

TEST(MetalPlan, AGrowingSequenceKeepsItsKernel) {
  const auto defines = [](int64_t seq_q, int64_t seq_k) {
    return plan_forward(problem_of({.seq_q = seq_q, .seq_k = seq_k}), kApple).defines.text();
  };
  for (const int64_t length : {17, 33, 1000, 131072}) {
    EXPECT_EQ(defines(1, length), defines(1, 1));
    EXPECT_EQ(defines(length, length), defines(64, 64));
  }
}

TEST(MetalPlan, VectorLoadsNeedAlignedRowsAndSmallStrides) {
  const auto aligned = [](const AttentionProblem& problem) {
    return plan_forward(problem, kApple).defines.text().find("ALIGNED_ROWS=1") != std::string::npos;
  };
  AttentionProblem problem = problem_of({});
  EXPECT_TRUE(aligned(problem));
  problem.k.row_stride = int64_t{1} << 26;
  EXPECT_FALSE(aligned(problem));
  problem.k.row_stride = 4098;
  EXPECT_FALSE(aligned(problem));
  EXPECT_FALSE(aligned(problem_of({.dim = 66})));
}

TEST(MetalPlan, VectorLoadsFromPagesNeedOffsetsThatFit32Bits) {
  const auto defines = [](const AttentionProblem& problem) { return plan_forward(problem, kApple).defines.spell(); };
  AttentionProblem problem = paged_of({.seq_q = 1}, 1024);
  problem.paging->k.block_stride = int64_t{1} << 40;
  EXPECT_THAT(defines(problem), HasSubstr(concat("KEY_ORDER=", abi::kByRow, " VALUE_ORDER=", abi::kByRow)));
  problem.v.row_stride = -(int64_t{1} << 28);
  EXPECT_THAT(defines(problem), HasSubstr(concat("KEY_ORDER=", abi::kByRow, " VALUE_ORDER=", abi::kByElement)));
}

TEST(MetalPlan, ForcedTilesAreUsedOrRefused) {
  EXPECT_EQ(plan_for(problem_of({.dim = 64}), Tiles{64, 48}), "metal float16 64x48");
  for (const Tiles tiles : {Tiles{36, 32}, {32, 20}, {512, 32}, {32, 128}}) {
    EXPECT_THAT([&] { plan_for(problem_of({}), tiles); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(concat("is ", tiles.queries, 'x', tiles.keys))));
  }
}

TEST(MetalPlan, RefusesMoreTilesThanItCanNumber) {
  EXPECT_THAT([] { plan_for(problem_of({.batch = 1 << 20, .seq_q = 1 << 20})); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("may have 2147483647 tiles")));
}

TEST(MetalPlan, AnIntegerCachesGroupsFitInHeadSlices) {
  for (const DType dtype : {DType::float32, DType::float16}) {
    for (int64_t dim = 1; dim <= kMaxHeadDim; ++dim) {
      for (const auto& [seq_q, dim_v] : {std::pair<int64_t, int64_t>{1, dim}, {1, 512}, {1024, dim}, {1024, 32}}) {
        AttentionProblem problem = paged_of({.seq_q = seq_q, .dim = dim, .dim_v = dim_v}, 4096, dtype);
        problem.paging->k.integers = problem.paging->v.integers = Format::int8;
        const ForwardPlan plan = plan_forward(problem, kApple);
        ASSERT_TRUE(fits(plan, kApple)) << plan.defines.spell();
        ASSERT_TRUE(plan.shape.slabs(dim) % 2 == 0 && plan.shape.slabs(dim_v) % 2 == 0) << plan.defines.spell();
        ASSERT_EQ(plan.shape.rows(), seq_q == 1 ? 8 : 32) << plan.defines.spell();
      }
    }
  }
}

TEST(MetalPlan, ASharedTileIsAsLargeAsTheBatchAndTheRegistersAllow) {
  const auto rows = [](const ProblemSizes& s, DType dtype = DType::float16) {
    AttentionProblem problem = paged_of(s, 4096, dtype);
    problem.paging->share_prefixes = true;
    const auto plan = plan_shared_tiles(problem, kApple);
    EXPECT_TRUE(!plan || fits(plan->tiles, {kMostThreads, kApple.group_memory}));
    return plan ? plan->tiles.shape.rows() : 0;
  };
  for (const DType dtype : {DType::float32, DType::float16}) {
    for (int64_t dim = 1; dim <= kMaxHeadDim; ++dim) {
      const int most = dim <= (dtype == DType::float32 ? 48 : 64) ? 256 : dim <= 128 ? 128 : dim <= 256 ? 64 : 32;
      ASSERT_EQ(rows({.batch = 64, .seq_q = 1, .kv_heads = 8, .dim = dim}, dtype), most) << dim;
    }
  }
  EXPECT_EQ(rows({.batch = 2, .seq_q = 1, .kv_heads = 8}), 32);
  EXPECT_EQ(rows({.batch = 9, .seq_q = 1, .kv_heads = 8}), 64);
  EXPECT_EQ(rows({.batch = 64, .seq_q = 1, .kv_heads = 1, .dim = 576}), 0);  // One query's heads fill it.
}

TEST(MetalBackwardPlan, EveryHeadSizeFits) {
  for (const runtime::Limits limits : {kApple, {384, 32768}}) {
    for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
      for (int64_t dim = 1; dim <= kMaxHeadDim; ++dim) {
        for (const int64_t dim_v : {dim, kMaxHeadDim + 1 - dim, kMaxHeadDim}) {
          const BackwardPlan plan = plan_backward(backward_of({.dim = dim, .dim_v = dim_v}, dtype), limits);
          ASSERT_TRUE(fits(plan, limits)) << plan.defines.spell();
          ASSERT_TRUE(std::max(dim, dim_v) > 128 || plan.shape.rows() == 32) << plan.defines.spell();
        }
      }
    }
  }
}

TEST(MetalBackwardPlan, OneKernelServesAllLengthsAndUpstreamStrides) {
  const auto defines = [](const BackwardProblem& problem) { return plan_backward(problem, kApple).defines.text(); };
  BackwardProblem problem = backward_of({.seq_q = 1, .seq_k = 9000});
  EXPECT_FALSE(plan_backward(problem, kApple).copies_grad_out);
  problem.grad_out = {.dtype = problem.dtype};
  EXPECT_TRUE(plan_backward(problem, kApple).copies_grad_out);
  EXPECT_EQ(defines(problem), defines(backward_of({})));
}

TEST(MetalBackwardPlan, TrustsTheSavedRowMaxOnlyWhereItRoundsAsTheForwardDoes) {
  EXPECT_FALSE(plan_backward(backward_of({.dim = 64}), kApple).recomputes_stats);
  EXPECT_TRUE(plan_backward(backward_of({.dim = 128}), kApple).recomputes_stats);
  EXPECT_TRUE(plan_backward(backward_of({.seq_q = 1, .dim = 64}), kApple).recomputes_stats);
  BackwardProblem rounded = backward_of({.dim = 64}, DType::float32);
  rounded.precision = Precision::half;
  EXPECT_TRUE(plan_backward(rounded, kApple).recomputes_stats);
}

TEST(MetalBackwardPlan, RefusesMoreRowsThanItCanNumber) {
  EXPECT_THAT([] { plan_backward(backward_of({.batch = 1 << 10, .seq_q = 1 << 17}), kApple); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("may have 2147483647 rows, but batch 1024")));
}

}  // namespace
}  // namespace foveal::metal::simdgroup
