#include <gmock/gmock.h>

#include <cstdlib>
#include <set>

#include "backends/cuda/families.h"
#include "problem/layout.h"
#include "problems.h"

namespace foveal::cuda {
namespace {

using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

std::string kernel_for(const AttentionProblem& problem, const runtime::Limits& limits = kH100) {
  return describe(problem, plan_attention(problem, limits));
}

AttentionProblem in_integers(AttentionProblem p, Format format) {
  p = paged(p, DType::uint8);
  p.paging->k.integers = p.paging->v.integers = format;
  for (Strided* cache : {&p.k, &p.v}) {
    cache->head_stride = row_bytes(format, p.dim);
    cache->row_stride = p.kv_heads * cache->head_stride;
  }
  return p;
}

TEST(CudaPlan, IntegerDecodesFitEveryGpu) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (const Format format : {Format::int8, Format::int4}) {
      for (int dim = 32; dim <= kMaxHeadDim; dim += 32) {
        for (const int seq_q : {1, 4, 8}) {
          const Plan plan = plan_attention(in_integers(problem_of(DType::bfloat16, dim, dim, seq_q), format), limits);
          ASSERT_LE(plan.shared_bytes, limits.group_memory) << dim;
          ASSERT_GE(plan.resident, 1);
          ASSERT_TRUE(dim > 256 || plan.family->name == "decode") << dim;
        }
      }
    }
  }
}

TEST(CudaPlan, AnUnevenBatchGetsTallTilesOnlyInInt8) {
  AttentionProblem p = problem_of(DType::bfloat16, 128, 128, 13);
  p.cu_seqlens_q.data = memory;
  EXPECT_EQ(plan_attention(in_integers(p, Format::int8), kH100).tile_rows, 32);
  EXPECT_EQ(plan_attention(in_integers(p, Format::int4), kH100).tile_rows, 16);
}

TEST(CudaPlan, EveryPagedHeadSizeFitsEveryGpu) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      for (int dim = 1; dim <= kMaxHeadDim; dim += 5) {
        for (const int seq_q : {1, 4096}) {
          for (const DType stored : {dtype, DType::float8_e4m3}) {
            const Plan plan = plan_attention(paged(problem_of(dtype, dim, dim, seq_q), stored), limits);
            ASSERT_LE(plan.shared_bytes, limits.group_memory) << dim;
            ASSERT_GE(plan.resident, 1);
          }
        }
      }
    }
  }
}

TEST(CudaPlan, PagedDecodingIsSpreadOverTheWholeGpuUnlessItIsDeterministic) {
  AttentionProblem problem = paged(problem_of(DType::bfloat16, 128, 128, 1), DType::bfloat16);
  const Plan plan = plan_attention(problem, kH100);
  EXPECT_EQ(plan.pack, problem.heads / problem.kv_heads);
  EXPECT_EQ(plan.stream_k_ctas, kH100.processors * plan.resident / problem.kv_heads);
  problem.deterministic = true;
  EXPECT_EQ(plan_attention(problem, kH100).stream_k_ctas, 0);
}

TEST(CudaPlan, ALargeMaskAndItsGradientHaveBlockMasksOnEveryGpu) {
  BackwardProblem problem{problem_of(DType::bfloat16, 64, 64)};
  problem.grad_q = problem.grad_k = problem.grad_v = problem.grad_out = problem.q;
  problem.mask = problem.grad_mask = contiguous(memory, DType::float32, 1, problem.seq_q, 1, problem.seq_k);
  for (const runtime::Limits& limits : {kH100, kA100}) {
    EXPECT_TRUE(plan_attention(problem, limits).block_mask);
    EXPECT_TRUE(plan_backward(problem, limits).mask.value_or(Pass{}).block_mask);
  }
}

TEST(CudaPlan, FewRowsTakeTheDecodingKernelWhereItCanLoadTheirKeys) {
  const auto decodes = [](const AttentionProblem& p) { return plan_attention(p, kA100).family->name == "decode"; };
  const AttentionProblem dense = problem_of(DType::bfloat16, 128, 80, 4);
  EXPECT_TRUE(decodes(dense));
  EXPECT_TRUE(decodes(paged(dense, DType::bfloat16, 12)));
  EXPECT_TRUE(decodes(paged(dense, DType::float8_e4m3)));
  EXPECT_FALSE(decodes(paged(dense, DType::float8_e4m3, 12)));
  EXPECT_FALSE(decodes(problem_of(DType::bfloat16, 128, 80, 5)));
  EXPECT_FALSE(decodes(problem_of(DType::bfloat16, 128, 76, 1)));
  EXPECT_FALSE(decodes(problem_of(DType::bfloat16, 256, 256, 1)));
  EXPECT_FALSE(decodes(problem_of(DType::float32, 64, 64, 1)));
}

TEST(CudaPlan, PagedPrefillTakesHopperWithAnyPageSizeAndInFp8) {
  for (const int dim : {16, 64, 128, 192, 256}) {
    const AttentionProblem dense = problem_of(DType::bfloat16, dim, dim);
    for (const int page : {1, 12, 24}) {
      EXPECT_THAT(kernel_for(paged(dense, DType::bfloat16, page)), StartsWith("cuda hopper"));
      EXPECT_THAT(kernel_for(paged(dense, DType::float8_e4m3, page)), StartsWith("cuda hopper"));
    }
  }
}

TEST(CudaPlan, TheGroupedFamilyTakesWideHeadsAndManyRows) {
  const auto family = [](int64_t dim, int64_t seq_q, const runtime::Limits& limits = kH100) {
    return plan_attention(paged(problem_of(DType::bfloat16, dim, dim, seq_q), DType::bfloat16), limits).family->name;
  };
  EXPECT_EQ(family(128, 4), "decode");
  EXPECT_EQ(family(128, 5), "grouped");
  EXPECT_EQ(family(64, 5), "general");
  EXPECT_EQ(family(256, 1), "grouped");
  EXPECT_EQ(family(512, 1), "grouped");
  EXPECT_EQ(family(576, 1), "general");
  EXPECT_EQ(family(512, 1, kA100), "general");
  EXPECT_EQ(kernel_for(problem_of(DType::bfloat16, 512, 512)), "cuda grouped bfloat16 128x64");
}

TEST(CudaPlan, MlaLoadsEachKeyOnceAndItsTilesShareThemByHeads) {
  AttentionProblem problem = paged(problem_of(DType::bfloat16, 576, 512, 2), DType::bfloat16);
  problem.heads = 128;
  problem.kv_heads = 1;
  EXPECT_THAT(plan_attention(problem, kH100).defines.text(), HasSubstr("VALUES_IN_KEYS=0"));
  problem.v = problem.k;
  const Plan plan = plan_attention(problem, kH100);
  EXPECT_THAT(plan.defines.text(), HasSubstr("VALUES_IN_KEYS=1"));
  EXPECT_EQ(plan.pack * problem.seq_q, plan.tile_rows);
  EXPECT_THAT(plan.defines.text(), HasSubstr("CLUSTER=2"));
  problem.paging->page = 1;
  EXPECT_THAT(plan_attention(problem, kH100).defines.text(), HasSubstr("CLUSTER=1"));
}

TEST(CudaPlan, EveryHeadSizeFitsEveryGpuWithEveryOption) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      for (int dim = 1; dim <= kMaxHeadDim; dim += dim == 1 ? 7 : 8) {
        for (const int dim_v : {1, dim, 256, 576}) {
          for (const int seq_q : {1, 4096}) {
            AttentionProblem problem = problem_of(dtype, dim, dim_v, seq_q);
            problem.mask = {memory, DType::float32, 0, 1, 0, 3};
            problem.presets = variant::make_presets("test", {.alibi_slopes = TensorView()}, 1, true);
            const Plan plan = plan_attention(problem, limits);
            ASSERT_LE(plan.shared_bytes, limits.group_memory) << dim << ' ' << dim_v;
            ASSERT_GE(plan.resident, 1);
            const bool hopper =
                limits.architecture == 90 && dtype != DType::float32 && std::max(dim, dim_v) <= 256 && seq_q > 1;
            ASSERT_EQ(plan.family->name == "hopper", hopper) << dim << ' ' << dim_v;
          }
        }
      }
    }
  }
}

/// What FOVEAL_LOG prints while the problem is planned.
std::string log_of(const AttentionProblem& problem, const runtime::Limits& limits = kH100,
                   const Overrides& overrides = {}) {
  setenv("FOVEAL_LOG", "1", 1);
  testing::internal::CaptureStderr();
  plan_attention(problem, limits, overrides);
  unsetenv("FOVEAL_LOG");
  return testing::internal::GetCapturedStderr();
}

TEST(CudaPlan, TheLogSaysWhyEachFasterFamilyWasPassedOver) {
  const AttentionProblem plain = problem_of(DType::bfloat16, 128, 128);
  EXPECT_EQ(log_of(plain), "");
  EXPECT_EQ(log_of(problem_of(DType::bfloat16, 256, 256, 1), kA100),
            "foveal: passed over cuda hopper: needs sm_90, but the device is sm_80\n"
            "foveal: passed over cuda decode: needs head sizes up to 128, but dim is 256 and dim_v is 256\n"
            "foveal: passed over cuda grouped: needs sm_90, but the device is sm_80\n");
  EXPECT_EQ(log_of(problem_of(DType::bfloat16, 128, 128, 1)),
            "foveal: passed over cuda hopper: is slower than split-KV for few queries, and there are 1\n");
  EXPECT_THAT(log_of(plain, kH100, {"general"}), HasSubstr("hopper: FOVEAL_CUDA_FAMILY is general"));
  EXPECT_THAT(log_of(problem_of(DType::float32, 64, 64)), HasSubstr("float32"));
  EXPECT_THAT(log_of(problem_of(DType::float16, 64, 320)), HasSubstr("dim_v is 320"));
  AttentionProblem shifted = plain;
  shifted.v.data = memory + 2;
  EXPECT_THAT(log_of(shifted), HasSubstr("unlike v"));
  EXPECT_THAT(kernel_for(shifted), StartsWith("cuda general"));
}

TEST(CudaPlan, AForcedFamilyTakesFewQueriesToo) {
  const AttentionProblem dense = problem_of(DType::bfloat16, 128, 128, 1);
  EXPECT_EQ(plan_attention(dense, kH100, {"hopper"}).family->name, "hopper");
  EXPECT_EQ(plan_attention(dense, kH100, {"general"}).family->name, "decode");
  // The exception: a paged batch's decodes.
  EXPECT_EQ(plan_attention(paged(dense, DType::bfloat16), kH100, {"hopper"}).family->name, "decode");
}

TEST(CudaPlan, AnOutputThatTmaWouldOverrunIsStoredFromRegisters) {
  const auto macros = [](int dim) {
    return plan_attention(problem_of(DType::float16, dim, dim), kH100).defines.text();
  };
  EXPECT_THAT(macros(72), testing::Not(HasSubstr("O_SLOTS=0")));
  EXPECT_THAT(macros(70), HasSubstr("O_SLOTS=0"));
}

TEST(CudaPlan, AGrowingSequenceTakesOnlyAFewKernels) {
  const auto macros = [](int64_t seq_q, int64_t seq_k) {
    return plan_attention(problem_of(DType::bfloat16, 128, 128, seq_q, seq_k), kH100).defines.text();
  };
  std::set<std::string> prompts;
  for (int64_t length = 65; length < 300000; length += length / 16) {
    prompts.insert(macros(length, length));
    EXPECT_EQ(macros(1, length), macros(1, 512));
  }
  EXPECT_LE(prompts.size(), 4);
}

TEST(CudaPlan, FewTilesAreSmallerOrSplitTheirKeys) {
  EXPECT_EQ(kernel_for(problem_of(DType::bfloat16, 64, 64)), "cuda hopper bfloat16 256x64");
  EXPECT_EQ(plan_attention(problem_of(DType::bfloat16, 64, 64, 256, 900), kH100).tile_rows, 128);
  AttentionProblem chunk = problem_of(DType::bfloat16, 128, 128, 128, 32768);
  EXPECT_EQ(kernel_for(chunk), "cuda hopper bfloat16 128x128 in 2 splits");
  chunk.mask = {memory, DType::boolean, 0, 32768, 0, 1};  // A block mask's tiles are whole.
  EXPECT_EQ(plan_attention(chunk, kH100).splits, 1);
}

TEST(CudaPlan, ManyShortSequencesGetManySmallCtas) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    AttentionProblem problem = problem_of(DType::bfloat16, 64, 64, 2, 12);
    problem.batch = 500;
    EXPECT_EQ(kernel_for(problem, limits), "cuda general bfloat16 16x16");
    EXPECT_GE(plan_attention(problem, limits).resident, 12);
  }
}

TEST(CudaPlan, OnlyMostlyShortPackedSequencesGetAPassOfSmallCtas) {
  AttentionProblem p = problem_of(DType::bfloat16, 64, 64, 24000, 24000);
  p.cu_seqlens_q.data = p.cu_seqlens_k.data = memory;
  p.batch = 100;
  EXPECT_FALSE(repays_short_pass(p, kH100));
  p.batch = 1000;
  p.kv_heads = p.heads;
  EXPECT_TRUE(repays_short_pass(p, kH100));
  std::vector<std::string> kernels;
  for_short_and_long(p, kFewQueries, [&](const AttentionProblem& pass) { kernels.push_back(kernel_for(pass)); });
  EXPECT_THAT(kernels, testing::ElementsAre("cuda general bfloat16 32x32", "cuda hopper bfloat16 128x64"));
}

TEST(CudaPlan, TheGeneralFamilyHasASecondStageWhereThatCostsNoCta) {
  const auto stages = [](int dim, const runtime::Limits& limits) {
    return plan_attention(problem_of(DType::bfloat16, dim, dim), limits, {.family = "general"}).defines.text();
  };
  for (const int dim : {64, 96, 128}) EXPECT_THAT(stages(dim, kA100), HasSubstr("STAGES=2")) << dim;
  EXPECT_THAT(stages(64, kRtx4090), HasSubstr("STAGES=1"));
}

TEST(CudaPlan, DecodingSharesKeysAmongHeadsAndSplitsThemAmongProcessors) {
  const Plan plan = plan_attention(problem_of(DType::bfloat16, 128, 128, 1, 65536), kH100);
  EXPECT_EQ(plan.pack, 4);
  EXPECT_GE(plan.splits * 2 * 8, kH100.processors);
  EXPECT_EQ(plan_attention(problem_of(DType::bfloat16, 128, 128, 1, 100), kH100).splits, 1);
}

TEST(CudaPlan, OverridesAreObeyedOrRefused) {
  const AttentionProblem problem = problem_of(DType::bfloat16, 128, 128);
  EXPECT_EQ(describe(problem, plan_attention(problem, kH100, {"general", Tiles{64, 32}})),
            "cuda general bfloat16 64x32");
  EXPECT_EQ(describe(problem, plan_attention(problem, kH100, {"", Tiles{128, 96}})), "cuda hopper bfloat16 128x96");
  const auto refuses = [&](const runtime::Limits& limits, const Overrides& overrides, const char* words) {
    EXPECT_THAT([&] { plan_attention(problem, limits, overrides); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  refuses(kH100, {"", Tiles{256, 256}}, "FOVEAL_TILES is 256x256");
  refuses(kH100, {"general", Tiles{7, 32}}, "FOVEAL_TILES is 7x32");
  refuses(kH100, {"ampere"}, "\"ampere\"");
  refuses(kA100, {"hopper"}, "needs sm_90");
}

BackwardProblem backward_of(const AttentionProblem& forward) {
  BackwardProblem p{forward};
  p.grad_q = p.grad_k = p.q;
  p.grad_out = p.grad_v = p.v;
  return p;
}

TEST(CudaBackwardPlan, EveryHeadSizeFitsEveryGpuWithEveryOption) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      for (int dim = 1; dim <= kMaxHeadDim; dim += dim == 1 ? 7 : 8) {
        for (const int dim_v : {1, dim, 256, 576}) {
          BackwardProblem problem = backward_of(problem_of(dtype, dim, dim_v, dim % 16 == 0 ? 1 : 4096));
          problem.grad_mask = problem.mask = {memory, DType::float32, 0, 1, 0, 3};
          problem.presets = variant::make_presets("test", {.softcap = 30, .alibi_slopes = TensorView()}, 1, true);
          problem.dropout.threshold = 1;
          const BackwardPlan plan = plan_backward(problem, limits);
          ASSERT_NE(plan.keys.adds_dq, plan.queries.has_value());
          for (const Pass& pass : {plan.keys, plan.queries.value_or(plan.keys), plan.mask.value_or(Pass{})}) {
            ASSERT_GT(pass.threads, 0);
            ASSERT_LE(pass.shared_bytes, limits.group_memory) << dim << ' ' << dim_v;
            ASSERT_GE(pass.resident, 1);
          }
        }
      }
    }
  }
}

TEST(CudaBackwardPlan, WideHeadsArePairedWhereSharedMemoryAllows) {
  const auto is_paired = [](int dim, const runtime::Limits& limits) {
    return plan_backward(backward_of(problem_of(DType::bfloat16, dim, dim)), limits).keys.paired;
  };
  EXPECT_FALSE(is_paired(64, kA100));
  EXPECT_TRUE(is_paired(128, kA100));
  EXPECT_TRUE(is_paired(256, kA100));
  EXPECT_FALSE(is_paired(256, kRtx4090));
  EXPECT_FALSE(is_paired(272, kA100));
}

TEST(CudaBackwardPlan, ADeterministicCallAddsNothingUpAtomically) {
  for (const runtime::Limits& limits : {kH100, kA100}) {
    BackwardProblem problem = backward_of(problem_of(DType::bfloat16, 128, 128));
    EXPECT_TRUE(plan_backward(problem, limits).keys.adds_dq);
    problem.deterministic = true;
    EXPECT_FALSE(plan_backward(problem, limits).keys.adds_dq);
  }
}

TEST(CudaBackwardPlan, ATileHasAllOfAShortSequencesKeysOnEveryGpu) {
  for (const runtime::Limits& limits : {kH100, kA100, kRtx4090}) {
    for (int keys = 1; keys <= kShortKeys; ++keys) {
      BackwardProblem problem = backward_of(problem_of(DType::bfloat16, 64, 64, keys, keys));
      problem.batch = 500;
      problem.deterministic = true;
      const BackwardPlan plan = plan_backward(problem, limits);
      ASSERT_TRUE(plan.keys.all_keys && !plan.queries) << keys;
      ASSERT_GE(plan.keys.tile_rows, keys);
      ASSERT_GE(plan.keys.resident, 1);
    }
  }
}

TEST(CudaBackwardPlan, AGroupsHeadsGoApartOnlyUnderALongCausalMask) {
  BackwardProblem problem = backward_of(problem_of(DType::bfloat16, 128, 128));
  EXPECT_FALSE(plan_backward(problem, kH100).keys.heads_apart);
  problem.window_right = 0;
  EXPECT_TRUE(plan_backward(problem, kH100).keys.heads_apart);
  problem.deterministic = true;
  EXPECT_FALSE(plan_backward(problem, kH100).keys.heads_apart);
}

TEST(CudaBackwardPlan, ManyQueriesWithFewKeysEachTakeTwoPasses) {
  EXPECT_FALSE(plan_backward(backward_of(problem_of(DType::bfloat16, 128, 128, 4096, 200)), kH100).keys.adds_dq);
  EXPECT_TRUE(plan_backward(backward_of(problem_of(DType::bfloat16, 128, 128, 200, 200)), kH100).keys.adds_dq);
}

TEST(CudaBackwardPlan, FewKeysSplitTheirQueriesAmongProcessors) {
  const Pass few = plan_backward(backward_of(problem_of(DType::bfloat16, 64, 64, 4096, 77)), kH100).keys;
  EXPECT_GE(few.splits * 2 * 8, kH100.processors * 3 / 4);
  EXPECT_TRUE(few.partial);
  const Pass many = plan_backward(backward_of(problem_of(DType::bfloat16, 64, 64)), kH100).keys;
  EXPECT_EQ(many.splits, 1);
  EXPECT_FALSE(many.partial);
}

TEST(CudaBackwardPlan, AGradientThatTmaWouldOverrunGoesThroughScratch) {
  EXPECT_FALSE(plan_backward(backward_of(problem_of(DType::float16, 72, 72)), kH100).keys.partial);
  EXPECT_TRUE(plan_backward(backward_of(problem_of(DType::float16, 72, 70)), kH100).keys.partial);
}

}  // namespace
}  // namespace foveal::cuda
