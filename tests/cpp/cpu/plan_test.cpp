// How the CPU's forward pass chooses kernel families and work tiles.
#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "backends/cpu/forward/plan.h"
#include "support/fixtures.h"

namespace foveal::cpu {
namespace {

/// Plans call no kernel, so they can be made for instruction sets that this processor lacks.
template <int kLanes>
constexpr Kernels kNoKernels{.lanes = kLanes};

struct Machine {
  Isa isa;
  int threads;
};

template <int kLanes>
constexpr Machine machine_with(int threads) {
  return {{.kernels = &kNoKernels<kLanes>}, threads};
}

constexpr Machine kServer = machine_with<16>(16);

ForwardPlan plan_for(const AttentionProblem& problem, const Machine& machine, std::optional<Tiles> forced = {}) {
  return plan_forward(problem, machine.isa, machine.threads, forced);
}

AttentionProblem dense(int64_t seq_q, int64_t seq_k, int64_t heads, int64_t kv_heads) {
  AttentionProblem problem{
      .batch = 1, .seq_q = seq_q, .seq_k = seq_k, .heads = heads, .kv_heads = kv_heads, .dim = 64, .dim_v = 64};
  problem.k = problem.v = {.row_stride = kv_heads * 64, .head_stride = 64, .column_stride = 1};
  return problem;
}

TEST(CpuPlan, WorkTilesCoverEachVisibleKeyOfEachRowOnce) {
  for (const auto& [seq_q, seq_k] : {std::pair{1, 9000}, {5, 3}, {197, 197}, {40, 5000}, {1300, 1300}}) {
    for (const Machine& machine : {machine_with<4>(1), machine_with<8>(3), kServer}) {
      AttentionProblem problem = dense(seq_q, seq_k, 22, 11);
      problem.window_left = 4001;
      problem.window_right = 0;
      const ForwardPlan plan = plan_for(problem, machine);
      const Sequence sequence = sequence_at(problem, 0);
      std::map<std::pair<int64_t, int64_t>, int64_t> keys_of_row;
      for (int64_t index = 0; index < plan.work_tiles; ++index) {
        const WorkTile work = plan.work_tile(index);
        ASSERT_GT(work.rows, 0);
        ASSERT_LE(work.kv_heads * work.rows, plan.max_panels * plan.panel_rows());
        for (int64_t row = work.first_row; row < work.first_row + work.rows; ++row) {
          const int64_t keys = std::min(work.end_key, sequence.end_key(problem, row / 2)) -
                               std::max(work.first_key, sequence.first_key(problem, row / 2));
          for (int head = 0; head < work.kv_heads; ++head) {
            keys_of_row[{work.kv_head + head, row}] += std::max<int64_t>(keys, 0);
          }
        }
      }
      ASSERT_EQ(std::ssize(keys_of_row), 22 * seq_q);
      for (const auto& [row, keys] : keys_of_row) {
        const int64_t query = row.second / 2;
        ASSERT_EQ(keys, std::max<int64_t>(sequence.end_key(problem, query) - sequence.first_key(problem, query), 0));
      }
    }
  }
}

TEST(CpuPlan, TheVectorWithIdleLanesGoesWhereRowsSeeFewKeys) {
  const auto panel_sizes = [](const AttentionProblem& problem) {
    const ForwardPlan plan = plan_for(problem, kServer);
    const Partition panels = plan.work_tile(0).plan->panels(problem, {0, 85}, 48, 16);
    return std::tuple{panels.parts, panels.size(0), panels.size(1)};
  };
  AttentionProblem problem = dense(85, 85, 1, 1);
  EXPECT_EQ(panel_sizes(problem), std::tuple(2, 48, 37));
  problem.window_right = 0;
  EXPECT_EQ(panel_sizes(problem), std::tuple(2, 37, 48));
}

TEST(CpuPlan, OneHeadKeepsEveryThreadBusy) {
  for (const auto& [seq_q, seq_k] : {std::pair{1, 16384}, {64, 16384}, {1024, 1024}, {4096, 4096}}) {
    EXPECT_GE(plan_for(dense(seq_q, seq_k, 1, 1), kServer).work_tiles, 16) << seq_q << " by " << seq_k;
  }
}

TEST(CpuPlan, ALongSequenceAmongShortOnesGoesFirstInManyWorkTiles) {
  std::vector<int32_t> boundaries{0};
  for (int i = 0; i < 5000; ++i) boundaries.push_back(boundaries.back() + 4);
  boundaries.push_back(boundaries.back() + 2000);
  AttentionProblem problem = dense(boundaries.back(), boundaries.back(), 1, 1);
  problem.batch = std::ssize(boundaries) - 1;
  problem.cu_seqlens_q = problem.cu_seqlens_k = {.data = boundaries.data(), .stride = 1};
  const ForwardPlan plan = plan_for(problem, kServer);
  EXPECT_EQ(plan.work_tile(15).plan->rows, 2000);
  EXPECT_EQ(plan.grain.when_left(plan.work_tiles), 1);
}

TEST(CpuPlan, ThreadsDoNotChangeHowKeysAreGrouped) {
  for (const AttentionProblem& problem : {dense(1, 30000, 8, 2), dense(100, 9000, 2, 2), dense(700, 700, 1, 1)}) {
    const auto grouping = [&](int threads) {
      const ForwardSequence sequence = plan_for(problem, machine_with<8>(threads)).sequences[0];
      return std::tuple(sequence.family, sequence.block_keys, sequence.split_keys);
    };
    for (const int threads : {2, 7, 200}) EXPECT_EQ(grouping(threads), grouping(1));
  }
}

TEST(CpuPlan, PartialResultsDoNotGrowWithTheLength) {
  for (const int64_t seq_q : {1, 100, 10'000, 1'000'000}) {
    EXPECT_LE(plan_for(dense(seq_q, kMaxLength, 8, 2), kServer).partials, 8192);
  }
}

TEST(CpuFamilies, EachSequenceTakesTheFirstThatFits) {
  const AttentionKernel kernel{};
  const Isa plain = kServer.isa, dot{.kernels = plain.kernels, .prefill_bf16 = &kernel},
            amx{.kernels = plain.kernels, .prefill_amx = &kernel};
  const auto choice = [](const Isa& isa, int64_t rows, DType dtype, DType cache) {
    return choose_family({.dtype = dtype, .k = {.dtype = cache}}, isa, {rows}).name;
  };
  constexpr DType kBf16 = DType::bfloat16;
  EXPECT_EQ(choice(amx, 15, kBf16, kBf16), "decode");
  EXPECT_EQ(choice(amx, 16, kBf16, kBf16), "prefill_amx");
  EXPECT_EQ(choice(dot, 16, kBf16, kBf16), "prefill_bf16");
  EXPECT_EQ(choice(plain, 16, kBf16, kBf16), "prefill");
  for (const Isa& isa : {amx, dot}) {
    EXPECT_EQ(choice(isa, 16, DType::float16, DType::float16), "prefill");
    EXPECT_EQ(choice(isa, 16, kBf16, DType::float8_e4m3), choice(isa, 16, kBf16, kBf16));
  }
}

TEST(CpuFamilies, TheLogSaysWhyEachEarlierOneWasPassedOver) {
  const test::ScopedSetting log("FOVEAL_LOG", "1"), isa("FOVEAL_CPU_ISA", "portable");
  test::Arrays arrays;
  const TensorView x = arrays.normal(DType::float32, {1, 16, 1, 4});
  testing::internal::CaptureStderr();
  foveal::attention(x, x, x, {arrays.make(DType::float32, {1, 16, 1, 4})}, {});
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "foveal: passed over cpu prefill_8bit: precision is not 8bit\n"
            "foveal: passed over cpu decode_int: the call has no int8 or int4 cache\n"
            "foveal: passed over cpu decode_bf16: the call has no paged cache, and no chosen keys\n"
            "foveal: passed over cpu decode: a KV head has enough query rows to fill a vector\n"
            "foveal: passed over cpu gathered: no lists of keys were worth making\n"
            "foveal: passed over cpu prefill_amx: the instruction set is not amx\n"
            "foveal: passed over cpu prefill_bf16: the instruction set is not avx512_bf16\n"
            "foveal: plan: cpu portable float32 576x16 prefill\n");
}

TEST(CpuPlan, ASmallCallStaysOnItsThread) { EXPECT_EQ(plan_for(dense(4, 4, 2, 2), kServer).threads, 1); }

TEST(CpuPlan, ForcedTilesAreTakenOrRefused) {
  const AttentionProblem problem = dense(500, 500, 2, 2);
  const Tiles tiles = plan_for(problem, kServer, Tiles{64, 32}).tiles;
  EXPECT_EQ(std::pair(tiles.queries, tiles.keys), std::pair(64, 32));
  for (const Tiles bad : {Tiles{24, 32}, Tiles{64, 20}}) {
    EXPECT_THAT([&] { plan_for(problem, kServer, bad); },
                testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("a multiple of 16 queries")));
  }
}

}  // namespace
}  // namespace foveal::cpu
