// No launch of the Metal kernels is long enough for the watchdog, whatever the shape.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "backends/metal/families/simdgroup/plan/block_map.h"
#include "backends/metal/families/simdgroup/plan/key_lists.h"
#include "support/metal_problems.h"

namespace foveal::metal::simdgroup {
namespace {

constexpr double kBudget = 0x1p35;

constexpr ProblemSizes kLong[] = {{.seq_q = 4096, .seq_k = 4096},
                                  {.seq_q = 2048, .seq_k = 131072},
                                  {.seq_q = 32768, .seq_k = 32768, .dim = 576},
                                  {.seq_q = 40960, .seq_k = 40960, .kv_heads = 1},
                                  {.seq_q = 131072, .seq_k = 77, .dim = 576},
                                  {.batch = 4096, .dim = 64},
                                  {.batch = 512, .seq_q = 1, .seq_k = 131072, .kv_heads = 8},
                                  {.seq_q = 1, .seq_k = 1 << 26, .heads = 1, .kv_heads = 1},
                                  {.seq_q = 32, .seq_k = 1 << 24, .heads = 2, .kv_heads = 1, .dim = 576},
                                  {.seq_q = 1 << 22, .seq_k = 1, .heads = 8, .kv_heads = 1}};

/// `keys_of(tile)` is what a tile really streams, at `products` for each.
template <class Keys>
void expect_short(const Launches& launches, int64_t tiles, double products, const Keys& keys_of) {
  int64_t next = 0;
  for (const TileSpan& span : launches.spans) {
    ASSERT_EQ(span.first_tile, next);
    double total = 0, longest = 0;
    for (; next < span.first_tile + span.tiles; ++next) {
      total += products * keys_of(next);
      longest = std::max(longest, products * keys_of(next));
    }
    ASSERT_LE(total * span.splits_per_launch / span.splits, span.launch_cost);
    ASSERT_LE(span.launch_cost, 1.01 * kBudget);
    ASSERT_LE(longest / span.splits, kBudget / 256);
  }
  EXPECT_EQ(next, tiles);
}

void expect_short(const Schedule& schedule, double products, int64_t keys) {
  const Launches launches = launches_of(schedule);
  expect_short(launches, schedule.tiles, products, [&](int64_t) { return keys; });
  EXPECT_LE(launches.scratch_bytes, std::max(int64_t{64} << 20, launches.most_splits * schedule.split_bytes));
}

TEST(MetalLaunches, ForwardAndPaged) {
  for (const DType dtype : {DType::float32, DType::float16}) {
    for (const ProblemSizes& s : kLong) {
      for (const AttentionProblem& problem : {problem_of(s, dtype), paged_of(s, 4096, dtype)}) {
        const ForwardPlan plan = plan_forward(problem, kApple);
        expect_short(plan, 2.0 * plan.shape.rows() * s.dim, s.seq_k);
      }
    }
  }
}

TEST(MetalLaunches, Backward) {
  for (const DType dtype : {DType::float32, DType::float16}) {
    for (const ProblemSizes& s : kLong) {
      BackwardProblem problem = backward_of(s, dtype);
      problem.grad_mask = {.column_stride = 1};
      const BackwardPlan plan = plan_backward(problem, kApple);
      const double each = 1.0 * plan.shape.rows() * s.dim;
      expect_short(plan.queries, 3 * each, s.seq_k);
      expect_short(plan.keys, 4 * each * s.heads / s.kv_heads, s.seq_q);
      EXPECT_GE(plan.mask.owner_cost, 2 * each * plan.mask.steps_per_launch * plan.shape.block_rows);
      EXPECT_LE(plan.mask.owner_cost, kBudget / 256);
    }
  }
}

TEST(MetalLaunches, ChosenKeys) {
  constexpr ProblemSizes kMla = {.seq_q = 4096, .seq_k = 1 << 20, .heads = 128, .kv_heads = 1, .dim = 576};
  for (const ProblemSizes& s : {kMla, kLong[1], kLong[3], kLong[5], kLong[6], kLong[8]}) {
    for (const ChosenKeys& chosen : {ChosenKeys{.count = 2048}, ChosenKeys{.count = 16, .block = 128},
                                     ChosenKeys{.count = kMostChosenEntries, .block = 4}}) {
      BackwardProblem problem = backward_of(s);
      problem.chosen = chosen;
      // A tile has these keys if its queries have none in common.
      const int64_t pack = s.heads / s.kv_heads;
      const auto keys = [&](int64_t queries) {
        return std::min(std::min(queries, s.seq_q) * chosen.count * chosen.block, s.seq_k);
      };
      const ForwardPlan forward = plan_forward(problem, kApple);
      const int rows = forward.shape.rows();
      expect_short(forward, 2.0 * rows * s.dim, keys(ceil_div(rows, pack)));

      const BackwardPlan backward = plan_backward(problem, kApple);
      const Shape shape = backward.shape;
      expect_short(backward.queries, 3.0 * shape.rows() * s.dim, keys(ceil_div(shape.rows(), pack)));
      const ListedSchedule& listed = backward.listed;
      EXPECT_GE(listed.key_tiles * shape.rows(), keys(shape.block_rows));
      EXPECT_GE(listed.tile_cost, 4.0 * shape.rows() * shape.block_rows * pack * s.dim);
      EXPECT_LE(listed.tile_cost * listed.key_tiles_per_launch * listed.heads_per_launch, kBudget);

      const abi::AttentionParams params = {.pack = static_cast<uint32_t>(forward.pack),
                                           .tiles_per_head = static_cast<uint32_t>(forward.tiles_per_head)};
      const ListPlan lists = plan_lists(problem, params, rows, kBudget);
      EXPECT_LE(lists.list_cost * lists.lists_per_launch, kBudget);
      EXPECT_LE(lists.bytes(), 2.01 * s.batch * s.seq_q * (chosen.count + 1) * sizeof(int32_t));
    }
  }
}

TEST(MetalLaunches, EachStillFillsALargeGpu) {
  for (const ProblemSizes& s : kLong) {
    const Launches launches = launches_of(plan_forward(problem_of(s), kApple));
    EXPECT_GE(launches.spans[0].tiles * launches.spans[0].splits_per_launch, 128) << s.seq_q << ' ' << s.seq_k;
  }
}

TEST(MetalLaunches, DecodingIsBoundByTheBytesThatItReads) {
  const ProblemSizes s = {.batch = 64, .seq_q = 1, .seq_k = 32768, .kv_heads = 8};  // 8 GB, of which 2 are a budget
  EXPECT_GE(launches_of(plan_forward(problem_of(s), kApple)).count, 4);
}

TEST(MetalLaunches, OneLongSequenceAmongManyShortOnes) {
  std::vector<int32_t> lengths(5000, 64);
  lengths[100] = 1 << 17;
  const int64_t tokens = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
  AttentionProblem problem =
      problem_of({.batch = std::ssize(lengths), .seq_q = tokens, .seq_k = tokens, .heads = 2, .kv_heads = 2});
  problem.cu_seqlens_q = problem.cu_seqlens_k = {lengths.data()};
  const ForwardPlan plan = plan_forward(problem, kApple);

  std::vector<abi::Sequence> list;
  std::vector<int64_t> keys;
  for (const int32_t length : lengths) {
    list.push_back({.queries = length, .key_end = length, .first_tile = static_cast<uint32_t>(keys.size())});
    keys.insert(keys.end(), length / 32, length);
  }
  list.push_back({.first_tile = static_cast<uint32_t>(keys.size())});
  keys.resize(plan.tiles_per_head);
  const double needed = 2.0 * 32 * 256 * std::accumulate(keys.begin(), keys.end(), int64_t{0}) / kBudget;

  for (const int32_t transposed : {1, 0}) {
    const abi::AttentionParams params = {.transposed = transposed, .lookup = abi::kListedSequences, .head_groups = 2};
    const Launches launches = cut_into_launches(plan, listed_lengths(plan, params, list), kBudget);
    expect_short(launches, plan.tiles, 32 * 256, [&](int64_t tile) { return keys[tile % keys.size()]; });
    EXPECT_LE(launches.count, 1.1 * needed);
    // The block map has a word for every 1,024 keys of each tile's own sequence.
    const MapPlan map = plan_map({}, params, plan.shape, plan, listed_lengths(plan, params, list));
    EXPECT_EQ(map.words, 4999 * 2 + (1 << 17) / 32 * 128);
    std::reverse(keys.begin(), keys.end());  // Tiles of queries run from the last to the first.
  }
}

}  // namespace
}  // namespace foveal::metal::simdgroup
