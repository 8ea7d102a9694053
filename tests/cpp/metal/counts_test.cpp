// What the Metal attention kernels do, as the simulator counts it. docs/internals/metal.md quotes the output.
#include <gtest/gtest.h>

#include <cmath>
#include <iostream>
#include <set>

#include "base/log.h"
#include "base/numbers.h"
#include "foveal/backward.h"
#include "metal_sim/device.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

/// The attention kernel's buffers.
constexpr int kOut = 4, kQ = 7, kK = 8, kV = 9;
/// Those that stream past the tiles of query_gradients, and of key_gradients.
constexpr int kStreamedK = 9, kStreamedV = 10, kStreamedGradOut = 6, kStreamedQ = 7;
constexpr uint64_t kProductsEach = 8 * 8 * 8;

class MetalCounts : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = metal_sim::why_unavailable()) GTEST_SKIP() << *reason;
  }

  /// For a call of one launch.
  static metal_sim::Counts count(const Sizes& s, const AttentionOptions& options = {}) {
    Arrays arrays;
    const auto array = [&](int64_t rows, int64_t heads) {
      return arrays.normal(DType::float16, {s.batch, rows, heads, s.dim});
    };
    attention(array(s.seq_q, s.heads), array(s.seq_k, s.kv_heads), array(s.seq_k, s.kv_heads),
              {array(s.seq_q, s.heads)}, options);
    EXPECT_EQ(last_kernel().find("splits"), std::string::npos);
    return metal_sim::last_counts();
  }

  struct Passes {
    metal_sim::Counts forward, queries, keys, mask;
  };

  /// For one launch of each kernel. A floating mask gets a gradient.
  static Passes count_passes(const Sizes& s, const AttentionOptions& options = {}) {
    const ScopedSetting unchecked("FOVEAL_METAL_SIM_CHECK", "0");
    Arrays arrays;
    const auto array = [&] { return arrays.normal(DType::float16, {s.batch, s.seq_q, s.heads, s.dim}); };
    const auto keys = [&] { return arrays.normal(DType::float16, {s.batch, s.seq_k, s.kv_heads, s.dim}); };
    const Inputs x = {array(), keys(), keys()};
    InputGradients gradients = {array(), keys(), keys()};
    if (options.mask && options.mask->dtype != DType::boolean)
      gradients.mask = arrays.make(DType::float32, shape_of(*options.mask));
    const AttentionOutputs outputs = {.out = array(),
                                      .saved = arrays.make(DType::float32, {s.batch, s.heads, s.seq_q, kSavedPerRow})};
    attention(x.q, x.k, x.v, outputs, options);
    attention_backward(x.q, x.k, x.v, outputs, {array()}, gradients, options);
    EXPECT_EQ(last_kernel().find("launches"), std::string::npos);
    using metal_sim::last_counts;
    return {last_counts("attention"), last_counts("query_gradients"), last_counts("key_gradients"),
            gradients.mask ? last_counts("mask_gradient") : metal_sim::Counts{}};
  }

  /// Holds every kernel to the work of so many blocks of 32x32 scores.
  static void expect_blocks(const Sizes& s, const AttentionOptions& options, uint64_t blocks) {
    const uint64_t least = blocks * 32 * 32 * 2 * s.dim / kProductsEach;
    const auto [forward, queries, keys, mask] = count_passes(s, options);
    EXPECT_EQ(forward.matrix_operations, least);
    EXPECT_EQ(queries.matrix_operations, least * 3 / 2);
    EXPECT_EQ(keys.matrix_operations, least * 2);
    EXPECT_EQ(mask.matrix_operations, options.mask && options.mask->dtype != DType::boolean ? least : 0);
    for (const auto traffic : {forward.arguments[kK], forward.arguments[kV], queries.arguments[kStreamedK],
                               queries.arguments[kStreamedV], keys.arguments[kStreamedQ]}) {
      EXPECT_EQ(traffic.read, blocks * 32 * s.dim * 2);
    }
  }

  /// A mask [batch, heads, queries, keys] that shows the entries where `shown` holds.
  template <class Shown>
  TensorView make_mask(DType dtype, const std::vector<int64_t>& shape, const Shown& shown) {
    const TensorView mask = masks_.make(dtype, shape);
    fill(mask, [&](const Index& at) {
      const double weight = shown(at) ? 1 : 0;
      return dtype == DType::boolean ? weight : std::log(weight);
    });
    return mask;
  }

  /// Of all the batch rows and heads, the blocks with such an entry.
  template <class Shown>
  static uint64_t count_blocks(const Sizes& s, const Shown& shown) {
    std::set<Index> blocks;
    for (int64_t i = 0; i < s.batch * s.heads * s.seq_q * s.seq_k; ++i) {
      const int64_t row = i / s.seq_k, head = row / s.seq_q;
      const Index at = {head / s.heads, head % s.heads, row % s.seq_q, i % s.seq_k};
      if (shown(at)) blocks.insert({at[0], at[1], at[2] / 32, at[3] / 32});
    }
    return blocks.size();
  }

  static uint64_t least_operations(const Sizes& s) {
    return s.batch * s.heads * s.seq_q * s.seq_k * 2 * s.dim / kProductsEach;
  }
  static uint64_t key_bytes(const Sizes& s) { return s.batch * s.seq_k * s.kv_heads * s.dim * 2; }

 private:
  Arrays masks_;
  ScopedSetting backend_{"FOVEAL_BACKEND", "metal-sim"};
};

TEST_F(MetalCounts, AtLength1024) {
  for (const int64_t dim : {64, 128}) {
    const Sizes s = {.batch = 1, .seq_q = 1024, .seq_k = 1024, .heads = 5, .kv_heads = 5, .dim = dim};
    const auto counts = count(s);
    EXPECT_GE(counts.matrix_operations, least_operations(s));
    EXPECT_LE(counts.matrix_operations, least_operations(s) * 105 / 100);
    for (const int array : {kK, kV}) {
      EXPECT_GE(counts.arguments[array].read, key_bytes(s));
      EXPECT_LE(counts.arguments[array].read, key_bytes(s) * s.seq_q / 32);
    }
    EXPECT_EQ(counts.arguments[kQ].read, key_bytes(s));
    EXPECT_EQ(counts.arguments[kOut].written, key_bytes(s));
    std::cout << last_kernel() << ", dim " << dim << ", for each head: " << counts.matrix_operations / s.heads
              << " matrix operations (least " << least_operations(s) / s.heads << "), " << counts.barriers / s.heads
              << " barriers; bytes of Q " << counts.arguments[kQ].read / s.heads << ", K "
              << counts.arguments[kK].read / s.heads << ", V " << counts.arguments[kV].read / s.heads << ", output "
              << counts.arguments[kOut].written / s.heads << '\n';
  }
}

TEST_F(MetalCounts, BackwardAtLength1024) {
  for (const int64_t dim : {64, 128}) {
    const Sizes s = {.batch = 1, .seq_q = 1024, .seq_k = 1024, .heads = 1, .kv_heads = 1, .dim = dim};
    const auto [forward, queries, keys, mask] = count_passes(s);
    const uint64_t operations = queries.matrix_operations + keys.matrix_operations;
    EXPECT_GE(operations, least_operations(s) * 7 / 2);
    EXPECT_LE(operations, forward.matrix_operations * 7 / 2 * 105 / 100);
    std::cout << last_kernel() << ", dim " << dim << ": " << queries.matrix_operations << " and "
              << keys.matrix_operations << " matrix operations (forward " << forward.matrix_operations << "), "
              << queries.barriers << " and " << keys.barriers << " barriers; bytes of K, V, Q and grad_out";
    for (const auto traffic : {queries.arguments[kStreamedK], queries.arguments[kStreamedV], keys.arguments[kStreamedQ],
                               keys.arguments[kStreamedGradOut]}) {
      EXPECT_GT(traffic.read, 2 * key_bytes(s));
      EXPECT_LE(traffic.read, key_bytes(s) * s.seq_q / 32);
      std::cout << ' ' << traffic.read;
    }
    std::cout << '\n';
  }
}

TEST_F(MetalCounts, TheBackwardSkipsWhatPositionHides) {
  const Sizes s = {.batch = 1, .seq_q = 512, .seq_k = 512, .heads = 1, .kv_heads = 1, .dim = 64};
  AttentionOptions options;
  options.causal = true;
  const auto [forward, queries, keys, mask] = count_passes(s, options);
  EXPECT_LE(queries.matrix_operations + keys.matrix_operations, least_operations(s) * 7 / 2 * 53 / 100);
}

TEST_F(MetalCounts, KeysHiddenByPositionCostNothing) {
  const Sizes s = {.batch = 1, .seq_q = 512, .seq_k = 512, .heads = 1, .kv_heads = 1, .dim = 64};
  AttentionOptions options;
  options.causal = true;
  EXPECT_LE(count(s, options).matrix_operations, least_operations(s) * 51 / 100);
  options.window.left = 63;
  const auto counts = count(s, options);
  EXPECT_LE(counts.matrix_operations, least_operations(s) * 18 / 100);
  EXPECT_LE(counts.arguments[kK].read, 3 * key_bytes(s));
}

TEST_F(MetalCounts, ProductsAndLoadsFollowTheBlocksThatAMaskFunctionShows) {
  const Sizes s = {.batch = 1, .seq_q = 512, .seq_k = 512, .heads = 1, .kv_heads = 1, .dim = 64};
  // Documents, in which the bounds tell what is hidden, with a stripe of keys that only a visit finds.
  using namespace expression;
  AttentionOptions options;
  options.mask_mod = floor_divide(query(), 100) == floor_divide(key(), 100) || (key() * 0.5 > 3 && key() * 0.5 < 9);
  const auto shown = [](const Index& at) { return at[2] / 100 == at[3] / 100 || (at[3] > 6 && at[3] < 18); };
  expect_blocks(s, options, count_blocks(s, shown));

  // With a bias too, a block needs a score that both show.
  const auto biased = [](const Index& at) { return at[3] % 100 < 40; };
  options.mask = make_mask(DType::float16, {1, 1, s.seq_q, s.seq_k}, biased);
  expect_blocks(s, options, count_blocks(s, [&](const Index& at) { return shown(at) && biased(at); }));
}

TEST_F(MetalCounts, ProductsAndLoadsFollowTheBlocksThatAMaskTensorShows) {
  const std::vector<int64_t> shapes[] = {{2, 2, 128, 160}, {1, 1, 128, 160}, {2, 1, 1, 160}};
  for (const DType dtype : {DType::boolean, DType::float16}) {
    for (const auto& shape : shapes) {
      SCOPED_TRACE(concat(dtype, " of ", shape[0], 'x', shape[1], 'x', shape[2]));
      // Heads with one mask may share a tile, whose blocks then have fewer queries than are counted here.
      const Sizes s = {.batch = 2, .seq_q = 128, .seq_k = 160, .heads = 2, .kv_heads = 2 / shape[1], .dim = 64};
      // Documents that move with the batch row and the head, and one score in a block's last corner.
      const auto shown = [&](const Index& at) {
        const int64_t query = at[2] % shape[2], shift = 20 * (at[0] % shape[0]) + 50 * (at[1] % shape[1]);
        return (query + shift) / 45 == at[3] / 45 || (query == 31 && at[3] == 159);
      };
      AttentionOptions options;
      options.mask = make_mask(dtype, shape, shown);
      expect_blocks(s, options, count_blocks(s, shown));
    }
  }
}

TEST_F(MetalCounts, SplitsShareTheVisibleBlocksEvenly) {
  // Nearly all the visible columns lie together, where a cut by position would give 16 blocks of the 17 to one split.
  constexpr int64_t kLong = 32768, kVisible = 17 * 32;
  const auto shown = [](const Index& at) { return at[2] + at[3] < 32 || at[2] + at[3] >= kLong - kVisible + 32; };
  AttentionOptions options;
  options.mask = make_mask(DType::boolean, {1, 1, 1, kLong}, shown);
  const auto wide =
      count_passes({.batch = 1, .seq_q = 17, .seq_k = kLong, .heads = 1, .kv_heads = 1, .dim = 64}, options);
  options.mask = make_mask(DType::boolean, {1, 1, kLong, 1}, shown);
  const auto tall =
      count_passes({.batch = 1, .seq_q = kLong, .seq_k = 17, .heads = 1, .kv_heads = 1, .dim = 64}, options);
  for (const auto& counts : {wide.forward, wide.queries, tall.keys})
    EXPECT_EQ(counts.most_in_a_group, counts.matrix_operations / 17 * 9);
}

TEST_F(MetalCounts, ATileWithFewVisibleBlocksIsNotSplit) {
  constexpr int kPartials = 3;
  const Sizes s = {.batch = 1, .seq_q = 64, .seq_k = 1024, .heads = 1, .kv_heads = 1, .dim = 64};
  AttentionOptions options;
  options.mask =
      make_mask(DType::boolean, {1, 1, s.seq_q, s.seq_k}, [](const Index& at) { return at[2] >= 32 || at[3] < 100; });
  // Only the second tile leaves partial results, from two splits.
  EXPECT_EQ(count_passes(s, options).forward.arguments[kPartials].written, 2 * 32 * (s.dim + 4) * sizeof(float));
}

TEST_F(MetalCounts, AWholeBlockDoesNotReadTheMaskTensor) {
  constexpr int kMask = 10;
  const Sizes s = {.batch = 1, .seq_q = 64, .seq_k = 96, .heads = 1, .kv_heads = 1, .dim = 64};
  for (const DType dtype : {DType::boolean, DType::float16}) {
    AttentionOptions options;
    options.mask = make_mask(dtype, {1, 1, s.seq_q, s.seq_k}, [](const Index& at) { return at[2] + at[3] > 0; });
    EXPECT_EQ(count(s, options).arguments[kMask].read, 32 * 32 * size_of(dtype)) << dtype;
  }
}

TEST_F(MetalCounts, ALengthIsRoundedUpToOnly8) {
  Sizes s = {.batch = 1, .seq_q = 197, .seq_k = 197, .heads = 1, .kv_heads = 1, .dim = 64};
  const uint64_t operations = count(s).matrix_operations;
  s.seq_q = s.seq_k = 200;
  EXPECT_EQ(operations, least_operations(s));
}

TEST_F(MetalCounts, AWideHeadRepeatsNoProduct) {
  const Sizes s = {.batch = 1, .seq_q = 64, .seq_k = 64, .heads = 1, .kv_heads = 1, .dim = 576};
  const auto counts = count(s);
  EXPECT_EQ(counts.matrix_operations, least_operations(s));
  EXPECT_EQ(counts.arguments[kK].read, 2 * key_bytes(s));
}

TEST_F(MetalCounts, DecodingReadsEachKeyOnce) {
  const Sizes s = {.batch = 2, .seq_q = 1, .seq_k = 200, .heads = 16, .kv_heads = 2, .dim = 64};
  const auto counts = count(s);
  EXPECT_EQ(counts.arguments[kK].read, key_bytes(s));
  EXPECT_EQ(counts.arguments[kV].read, key_bytes(s));
}

}  // namespace
}  // namespace foveal::test
