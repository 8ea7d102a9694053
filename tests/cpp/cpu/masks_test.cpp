// The CPU's block lists and key lists, from mask functions and boolean masks, and the kernel that follows key lists.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <vector>

#include "backends/cpu/backward/plan.h"
#include "backends/cpu/forward/plan.h"
#include "base/log.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using namespace expression;
using testing::HasSubstr;

Expression apart(const Expression& a, const Expression& b) { return apply("abs", {a - b}); }
Expression distance() { return apart(query(), key()); }

/// A square of keys around each query, on a grid of tokens.
Expression neighbourhood(int side, int reach) {
  return apart(query() % side, key() % side) <= reach &&
         apart(floor_divide(query(), side), floor_divide(key(), side)) <= reach;
}

class CpuMasks : public KernelTest {
 protected:
  ~CpuMasks() override { set_num_threads(0); }

  void expect_gathered(const Inputs& inputs, const AttentionOptions& options) {
    EXPECT_EQ(backward_fault(inputs, options), "");
    EXPECT_THAT(last_kernel(), HasSubstr("gathered"));
  }
};

TEST_P(CpuMasks, FineGapsAreGathered) {
  AttentionOptions options;
  options.mask_mod = neighbourhood(40, 1) && query() != 5;
  // Two windows of queries, and a last vector that is not full
  expect_gathered(make_inputs({.batch = 1, .seq_q = 531, .seq_k = 500, .heads = 1, .dim = 3, .dim_v = 2}), options);
  // Rows of several heads, which a vector does not divide evenly, under every option that the kernel takes
  options.mask_mod = (query() - key()) % 16 == 0;
  options.score_mod = score() * (batch() + 1);
  options.alibi_slopes = arrays_.normal(DType::float32, {3}, 0.01);
  options.window.left = 140;
  options.key_start = arrays_.indices({3, 0});
  options.softcap = 4;
  options.dropout_p = 0.2;
  options.seed = uint64_t{1};
  options.sinks = arrays_.normal(DType::float32, {3});
  expect_gathered(make_inputs({.seq_q = 70, .seq_k = 170, .heads = 3, .dim = 17, .dim_v = 20}), options);
}

TEST_P(CpuMasks, AScoreFunctionGetsTheGatheredPositions) {
  const TensorView bias = arrays_.normal(DType::float32, {2, 200}), by_query = arrays_.normal(DType::float32, {90});
  AttentionOptions options;
  options.mask_mod = (query() - key()) % 32 == 0;
  options.score_mod = score() * read(by_query, {query()}) + read(bias, {head(), distance()});
  const Inputs inputs = make_inputs({.batch = 1, .seq_q = 90, .seq_k = 200, .dim = 4, .dim_v = 4});
  EXPECT_EQ(backward_fault(inputs, options, true, {bias, by_query}), "");
  EXPECT_THAT(last_kernel(), HasSubstr("gathered"));
}

TEST_P(CpuMasks, EachHeadMayHaveItsOwnKeys) {
  AttentionOptions options;
  options.mask = arrays_.make(DType::boolean, {2, 4, 1, 200});
  fill(*options.mask, [](const Index& at) { return at[3] % 31 == at[0] + 2 * at[1]; });
  const Inputs inputs = make_inputs({.seq_q = 33, .seq_k = 200, .heads = 4, .kv_heads = 2, .dim = 4, .dim_v = 4});
  expect_gathered(inputs, options);
  options.mask_mod = (key() + query()) % (head() + 2) != 0;
  expect_gathered(inputs, options);
}

TEST_P(CpuMasks, GatheredWorkIsDividedAmongThreads) {
  const ScopedSetting tiles("FOVEAL_TILES", "48x16");
  set_num_threads(5);
  AttentionOptions options;
  // The first is cut into rectangles in the backward pass, and the second into splits and chunks in the forward.
  for (const auto& [queries, keys] : {std::pair{200, 260}, {17, 1600}}) {
    options.mask_mod = (key() - query() % (queries / 17)) % 41 == 0;
    expect_gathered(make_inputs({.batch = 1, .seq_q = queries, .seq_k = keys, .heads = 1, .dim = 4, .dim_v = 4}),
                    options);
  }
}

// A weight of 0 would not stop a NaN among the values, or in the backward pass among the keys.
TEST_P(CpuMasks, HiddenKeysAreNeverMultiplied) {
  const Inputs inputs = make_inputs({.batch = 1, .seq_q = 40, .seq_k = 640, .heads = 1, .dim = 2, .dim_v = 2});
  for (const TensorView& tensor : {inputs.k, inputs.v})
    fill(tensor, [](const Index& at) { return at[1] % 10 == 3 ? std::sin(at[1] + at[3]) : NAN; });
  AttentionOptions by_function, by_tensor;
  by_function.mask_mod = key() % 10 == 3;
  by_tensor.mask = arrays_.make(DType::boolean, {40, 640});
  fill(*by_tensor.mask, [](const Index& at) { return at[1] % 10 == 3; });
  for (const AttentionOptions& options : {by_function, by_tensor}) expect_gathered(inputs, options);
}

TEST_P(CpuMasks, HiddenBlocksOfATensorAreNeverMultiplied) {
  const auto visible = [](int64_t key) { return key < 128 || (key >= 400 && key < 512); };
  const Inputs inputs = make_inputs({.batch = 1, .seq_q = 20, .seq_k = 640, .heads = 1, .dim = 4, .dim_v = 4});
  for (const TensorView& tensor : {inputs.k, inputs.v})
    fill(tensor, [&](const Index& at) { return visible(at[1]) ? std::sin(at[1] + at[3]) : NAN; });
  AttentionOptions options;
  options.mask = arrays_.make(DType::boolean, {20, 640});
  fill(*options.mask, [&](const Index& at) { return visible(at[1]) && at[1] != at[0] + 420; });
  EXPECT_EQ(backward_fault(inputs, options), "");
  EXPECT_THAT(last_kernel(), HasSubstr("prefill"));
}

// The bfloat16 kernels read such a mask in place. Its rows end within a pair.
TEST_P(CpuMasks, AMaskInTheDtypeOfTheInputsHidesKeysAtBothEnds) {
  const Inputs inputs = make_inputs({.batch = 1, .seq_q = 53, .seq_k = 107, .heads = 1, .dim = 35, .dim_v = 48});
  AttentionOptions options;
  options.mask = arrays_.make(dtype(), {53, 107});
  fill(*options.mask, [](const Index& at) {
    return at[1] < 19 || (at[0] < 40 && at[1] > 90) ? -INFINITY : std::sin(at[0] + 3 * at[1]);
  });
  EXPECT_EQ(fault(inputs, options), "");
  EXPECT_EQ(backward_fault(inputs, options), "");
}

FOVEAL_ON_EVERY_KERNEL(CpuMasks);

/// A problem with a mask and no other tensors, which is enough for lists and plans.
struct Masked {
  Masked(const Expression& mask, int64_t batch, int64_t heads, int64_t length)
      : variant(variant::lower("test", nullptr, &mask, {batch, heads, length, length})),
        problem{problem_of(batch, heads, length, {}, &variant)},
        lists(problem, isa, 1) {}

  Masked(std::vector<uint8_t>& flags, int64_t length)
      : problem{problem_of(1, 1, length, {flags.data(), DType::boolean, 0, length, 0, 1}, nullptr)},
        lists(problem, isa, 1) {}

  static AttentionProblem problem_of(int64_t batch, int64_t heads, int64_t length, const Strided& mask,
                                     const variant::Variant* variant) {
    AttentionProblem problem{.batch = batch, .seq_q = length, .seq_k = length, .heads = heads, .kv_heads = heads};
    problem.dim = problem.dim_v = 64;
    problem.mask = mask;
    problem.variant = variant;
    return problem;
  }

  const cpu::Isa& isa = cpu::available_isas().front();
  variant::Variant variant;
  BackwardProblem problem;
  cpu::BlockLists lists;
};

template <class Visible>
std::vector<uint8_t> flags_of(int64_t length, const Visible& visible) {
  std::vector<uint8_t> flags(length * length);
  for (int64_t at = 0; at < length * length; ++at) flags[at] = visible(at / length, at % length);
  return flags;
}

TEST(CpuBlockLists, AreSharedAndLinearAndLeaveFullBlocksUnmasked) {
  const Masked function(key() <= query(), 2, 3, 16384);
  EXPECT_EQ(function.lists.of(0).blocks.data(), function.lists.of(1).blocks.data());
  auto flags = flags_of(1280, [](int64_t query, int64_t key) { return key <= query; });
  const Masked tensor(flags, 1280);
  for (const cpu::SequenceLists& causal : {function.lists.of(0), tensor.lists.of(0)}) {
    ASSERT_EQ(causal.blocks.size(), 1U);
    EXPECT_TRUE(causal.keys.empty());
    for (const auto& runs : causal.blocks[0]) EXPECT_LE(runs.size(), 4U);
    const cpu::QueryBlocks blocks(causal.blocks[0], {1008, 1056});
    const cpu::Range visible = blocks.trim({0, 1280}), masked = blocks.masked(visible);
    EXPECT_EQ(std::tuple(visible.begin, visible.end, masked.begin, masked.end), std::tuple(0, 1056, 1008, 1056));
  }
}

TEST(CpuBlockLists, PutTheLongestRowsFirst) {
  auto flags = flags_of(1280, [](int64_t query, int64_t key) { return query < 100 || std::abs(query - key) < 64; });
  const Masked function(query() < 100 || distance() < 64, 1, 1, 8192), tensor(flags, 1280);
  for (const Masked* masked : {&function, &tensor}) {
    const auto forward = cpu::plan_forward(masked->problem, masked->isa, 8, std::nullopt, masked->lists);
    EXPECT_LT(forward.work_tile(0).first_row, 100);
  }
}

TEST(CpuBlockLists, LeaveOutHiddenWorkTiles) {
  auto flags = flags_of(1536, [](int64_t query, int64_t key) { return std::abs(query - key) < 16; });
  const Masked function(distance() < 64, 1, 1, 8192), tensor(flags, 1536);
  for (const auto& [band, share] : {std::pair{&function, 8}, {&tensor, 3}}) {
    const auto backward = cpu::plan_backward(band->problem, band->isa, 8, std::nullopt, band->lists);
    EXPECT_GE(backward.work_tiles.size(), 8U);
    int64_t area = 0;
    for (const auto& work : backward.work_tiles)
      area += (work.end_row - work.first_row) * (work.end_key - work.first_key);
    EXPECT_LT(area, band->problem.seq_q * band->problem.seq_k / share);
  }
}

TEST(CpuKeyLists, GroupQueriesWithLikeMasks) {
  // With consecutive queries in each vector of 16, these shares would be under 0.47, 0.4 and 0.34.
  const std::pair<Expression, double> masks[] = {
      {neighbourhood(64, 6), 0.6}, {neighbourhood(56, 4), 0.48}, {distance() < 600 && distance() % 3 == 0, 0.85}};
  for (const auto& [mask, least_share] : masks) {
    const Masked masked(mask, 1, 1, 2048);
    ASSERT_EQ(masked.lists.of(0).keys.size(), 1U);
    double visible = 0, computed = 0;
    for (const auto& runs : masked.lists.of(0).keys[0].runs) {
      for (const cpu::KeyRun& run : runs) {
        visible += run.count * std::popcount(run.lanes);
        computed += run.count * masked.isa.kernels->lanes;
      }
    }
    EXPECT_GE(visible / computed, least_share);
  }
}

TEST(CpuKeyLists, TakeLinearMemoryOrAreLeftOut) {
  const Masked dilated(distance() % 2 == 0, 1, 1, 4096);
  ASSERT_EQ(dilated.lists.of(0).keys.size(), 1U);
  for (const auto& runs : dilated.lists.of(0).keys[0].runs) EXPECT_LE(runs.size(), 9U);
  // A fiftieth of the keys, at random: few enough to gather, but no two neighbours make a run.
  const auto scattered = [](int64_t length) {
    return Masked((query() * 7919 + key() * 104729) % 30011 * (key() % 1009 + query()) % 50 == 0, 1, 1, length)
        .lists.of(0)
        .keys.size();
  };
  EXPECT_EQ(scattered(512), 1U);
  EXPECT_EQ(scattered(8192), 0U);
}

}  // namespace
}  // namespace foveal::test
