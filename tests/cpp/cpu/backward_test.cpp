// How the CPU shares the backward pass among threads.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cpu/backward/plan.h"
#include "base/log.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

struct Shape {
  int64_t seq_q, seq_k, heads, kv_heads;
  int64_t left = kUnbounded, right = kUnbounded;

  BackwardProblem problem() const {
    return {{.batch = 1,
             .seq_q = seq_q,
             .seq_k = seq_k,
             .heads = heads,
             .kv_heads = kv_heads,
             .dim = 64,
             .dim_v = 64,
             .window_left = left,
             .window_right = right}};
  }
};

constexpr Shape kShapes[] = {{4096, 4096, 1, 1},   {4096, 4096, 1, 1, kUnbounded, 0},
                             {2048, 2048, 8, 1},   {40000, 40000, 1, 1, 512, 0},
                             {16, 200000, 1, 1},   {50000, 77, 1, 1},
                             {1024, 1024, 17, 17}, {9000, 4000, 3, 3, kUnbounded, 0}};

cpu::BackwardPlan plan_for(const BackwardProblem& problem, int threads) {
  static constexpr cpu::Kernels kEightLanes{.lanes = 8};
  return cpu::plan_backward(problem, {.kernels = &kEightLanes}, threads, std::nullopt);
}

int64_t count_scores(const BackwardProblem& problem, const cpu::BackwardWorkTile& work) {
  const Sequence& sequence = work.plan->sequence;
  int64_t scores = 0;
  for (int64_t row = work.first_row; row < work.end_row; ++row) {
    const int64_t query = row / (problem.heads / problem.kv_heads);
    scores += std::max<int64_t>(0, std::min(work.end_key, sequence.end_key(problem, query)) -
                                       std::max(work.first_key, sequence.first_key(problem, query)));
  }
  return scores;
}

// In the model, a work tile's time is its scores, and it cannot end before the earlier ones of its reductions.
TEST(CpuBackwardPlan, CoversEachScoreOnceAndKeepsThreadsBusy) {
  for (const Shape& shape : kShapes) {
    const BackwardProblem problem = shape.problem();
    const cpu::BackwardPlan whole = plan_for(problem, 1);
    ASSERT_EQ(std::ssize(whole.work_tiles), shape.kv_heads);
    const int64_t expected = count_scores(problem, whole.work_tiles[0]) * shape.kv_heads;
    for (const int threads : {16, 64}) {
      const cpu::BackwardPlan plan = plan_for(problem, threads);
      std::vector<int64_t> thread_ends(threads), reduction_ends(plan.reductions.size());
      int64_t scores = 0;
      for (const cpu::BackwardWorkTile& work : plan.work_tiles) {
        const int64_t time = count_scores(problem, work);
        scores += time;
        int64_t& end = *std::min_element(thread_ends.begin(), thread_ends.end()) += time;
        for (const cpu::Ticket ticket : {work.dq_ticket, work.dkv_ticket}) {
          if (!ticket.alone()) end = reduction_ends[ticket.reduction] = std::max(end, reduction_ends[ticket.reduction]);
        }
      }
      SCOPED_TRACE(concat(shape.seq_q, " by ", shape.seq_k, " on ", threads));
      EXPECT_EQ(scores, expected);
      EXPECT_LT(*std::max_element(thread_ends.begin(), thread_ends.end()) * threads, expected * 5 / 4);
      // One float32 copy of the gradients.
      EXPECT_LE(plan.floats, (shape.seq_q * shape.heads + 2 * shape.seq_k * shape.kv_heads) * 64);
    }
  }
}

TEST(CpuBackwardPlan, ManyHeadsStayWhole) {
  const BackwardProblem problem = Shape{1024, 1024, 500, 500}.problem();
  const cpu::BackwardPlan plan = plan_for(problem, 8);
  EXPECT_GE(
      std::count_if(plan.work_tiles.begin(), plan.work_tiles.end(), [](const auto& work) { return work.alone(); }),
      492);
}

TEST(CpuBackwardPlan, SparseHeadsAreDividedOnlyIfThreadsWouldIdle) {
  const BackwardProblem windows = Shape{4096, 4096, 8, 8, 100, 100}.problem(),
                        dense = Shape{4096, 4096, 8, 8}.problem();
  EXPECT_EQ(plan_for(windows, 4).work_tiles.size(), 8U);
  EXPECT_GT(plan_for(windows, 5).work_tiles.size(), 8U);
  EXPECT_GT(plan_for(dense, 4).work_tiles.size(), 8U);
}

TEST(CpuBackwardPlan, AMaskWithoutRowsNeedsOneRowOfAccumulator) {
  BackwardProblem problem = Shape{100000, 100000, 2, 2}.problem();
  float element = 0;
  problem.grad_mask = {.data = &element, .column_stride = 1};
  const cpu::BackwardPlan plan = plan_for(problem, 1);
  EXPECT_EQ(plan.work_tiles.size(), 2U);
  EXPECT_LT(plan.max_mask_floats, 2 * problem.seq_k);
}

class CpuBackwardThreads : public testing::Test {
 protected:
  ~CpuBackwardThreads() override { set_num_threads(0); }

  /// Every element of every gradient.
  std::vector<double> gradients(const AttentionOptions& options, int threads) {
    set_num_threads(threads);
    const auto like = [&](const TensorView& view) {
      return arrays_.make(DType::float32, {view.shape.begin(), view.shape.begin() + view.rank});
    };
    const InputGradients results{like(q_), like(k_), like(k_), like(*options.mask), like(*options.sinks)};
    attention_backward(q_, k_, k_, forward_, {q_}, results, options);
    std::vector<double> elements;
    for (const TensorView& view : {results.q, results.k, results.v, *results.mask, *results.sinks}) {
      for_each_index(view, [&](const Index& index) { elements.push_back(load(view, index)); });
    }
    return elements;
  }

  static constexpr int64_t kQueries = 260, kKeys = 200;
  Arrays arrays_;
  TensorView q_ = arrays_.normal(DType::float32, {1, kQueries, 2, 5});
  TensorView k_ = arrays_.normal(DType::float32, {1, kKeys, 1, 5});
  AttentionOutputs forward_{.out = arrays_.make(DType::float32, {1, kQueries, 2, 5}),
                            .saved = arrays_.make(DType::float32, {1, 2, kQueries, kSavedPerRow})};
};

TEST_F(CpuBackwardThreads, ADividedHeadRepeatsAndMatchesAWholeOne) {
  const ScopedSetting tiles("FOVEAL_TILES", "32x16");
  for (const std::vector<int64_t>& mask : {std::vector{kQueries, kKeys}, {2, 1, kKeys}, {kQueries, 1}}) {
    AttentionOptions options;
    options.causal = true;
    options.dropout_p = 0.2;
    options.seed = uint64_t{3};
    options.mask = arrays_.normal(DType::float32, mask);
    options.sinks = arrays_.normal(DType::float32, {2});
    attention(q_, k_, k_, forward_, options);
    const std::vector<double> whole = gradients(options, 1), divided = gradients(options, 5);
    if (cpu::num_threads() == 1) GTEST_SKIP() << "There is no OpenMP runtime.";
    EXPECT_TRUE(last_kernel().ends_with("split backward")) << last_kernel();
    EXPECT_TRUE(gradients(options, 5) == divided);
    for (size_t i = 0; i < whole.size(); ++i) ASSERT_NEAR(divided[i], whole[i], 2e-5 * (1 + std::abs(whole[i]))) << i;
  }
}

}  // namespace
}  // namespace foveal::test
