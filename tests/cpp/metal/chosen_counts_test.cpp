// What the Metal kernels do for chosen keys, as the simulator counts it. docs/internals/metal.md quotes the output.
#include <gtest/gtest.h>

#include <algorithm>
#include <iostream>

#include "foveal/backward.h"
#include "metal_sim/device.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using metal_sim::last_counts;
using metal_sim::take_totals;
using metal_sim::Totals;

/// A tile has 4 queries, and each of them an MMA row tile.
constexpr int64_t kQueries = 32, kHeads = 8, kDim = 16, kTileQueries = 4;
constexpr int64_t kShort = 32768, kLong = 10 * kShort;
/// The attention kernel's buffer.
constexpr int kK = 8;
constexpr uint64_t kRowBytes = 2 * kDim, kProductsEach = 8 * 8 * 8;

/// How the queries choose: each has `count` entries, of which the first `common` are the same for all.
struct Choice {
  int64_t keys = kShort, count = 512, common = 456, block = 1;

  /// The forward's, if no product were wasted.
  uint64_t least_operations() const { return kQueries * kHeads * count * block * 2 * kDim / kProductsEach; }
};

class MetalChosenCounts : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = metal_sim::why_unavailable()) GTEST_SKIP() << *reason;
  }

  TensorView zeros(const std::vector<int64_t>& shape) { return arrays_.zeros(DType::float16, shape); }

  /// The entries are scattered over all the keys, and no query has one twice.
  AttentionOptions choose(const Choice& choice) {
    AttentionOptions options;
    options.indices = arrays_.make(DType::int32, {1, kQueries, choice.count});
    options.index_block = choice.block;
    constexpr int64_t kPrime = 7919;
    fill(*options.indices, [&](const Index& at) {
      const int64_t number = at[2] < choice.common ? at[2] : at[1] * choice.count + at[2];
      return static_cast<double>(number * kPrime % (choice.keys / choice.block));
    });
    return options;
  }

  struct Passes {
    Totals forward, backward;
  };

  Passes count_passes(const Choice& choice, bool backward = false) {
    const auto queries = [&] { return zeros({1, kQueries, kHeads, kDim}); };
    const auto keys = [&] { return zeros({1, choice.keys, 1, kDim}); };
    const Inputs x = {queries(), keys(), keys()};
    const AttentionOutputs outputs = {.out = queries(),
                                      .saved = arrays_.make(DType::float32, {1, kHeads, kQueries, kSavedPerRow})};
    const AttentionOptions options = choose(choice);
    // A device's first call checks it, which is not to be counted.
    attention(x.q, slice(x.k, 1, 0, 1), slice(x.v, 1, 0, 1), outputs);
    take_totals();
    attention(x.q, x.k, x.v, outputs, options);
    const Totals forward = take_totals();
    if (backward) attention_backward(x.q, x.k, x.v, outputs, {queries()}, {queries(), keys(), keys()}, options);
    return {forward, take_totals()};
  }

  /// Each query is a sequence of its own, and all have the same pages.
  Totals count_decoding(const Choice& choice) {
    constexpr int64_t kPage = 16;
    const int64_t pages = choice.keys / kPage;
    TensorView table = arrays_.make(DType::int32, {1, pages});
    fill(table, [](const Index& at) { return static_cast<double>(at[1] ^ 1); });
    table.shape[0] = kQueries;
    table.strides[0] = 0;
    const auto cache = [&] { return zeros({pages, kPage, 1, kDim}); };
    const TensorView lengths = arrays_.indices(std::vector(kQueries, choice.keys));
    PagedOptions options;
    options.indices = TensorView{choose(choice).indices->data, DType::int32, {kQueries, choice.count}, {}};
    take_totals();
    paged_attention(zeros({kQueries, kHeads, kDim}), cache(), cache(), table, lengths,
                    {zeros({kQueries, kHeads, kDim})}, options);
    return take_totals();
  }

  static void expect_alike(std::string_view work, const Totals& few, const Totals& many) {
    std::cout << work << ", at " << kShort << " and " << kLong << " keys:";
    for (const auto& [name, field] :
         {std::pair{"matrix operations", &Totals::matrix_operations}, std::pair{"barriers", &Totals::barriers},
          std::pair{"launches", &Totals::launches}, std::pair{"bytes moved", &Totals::bytes_moved},
          std::pair{"bytes allocated", &Totals::bytes_allocated}}) {
      const auto [least, most] = std::minmax(few.*field, many.*field);
      EXPECT_GT(least, 0) << name;
      EXPECT_LE(most, least * 105 / 100) << name;
      std::cout << ' ' << few.*field << " and " << many.*field << ' ' << name << ';';
    }
    std::cout << '\n';
  }

 private:
  Arrays arrays_;
  ScopedSetting backend_{"FOVEAL_BACKEND", "metal-sim"}, unchecked_{"FOVEAL_METAL_SIM_CHECK", "0"};
};

TEST_F(MetalChosenCounts, WorkAndMemoryDoNotGrowWithTheKeys) {
  Passes few = count_passes({.keys = kShort}, true), many = count_passes({.keys = kLong}, true);
  expect_alike("forward", few.forward, many.forward);
  expect_alike("decoding", count_decoding({.keys = kShort}), count_decoding({.keys = kLong}));

  // Every key must be given a gradient. Its float32 sums are cleared, read and stored in 16 bits.
  constexpr uint64_t kSumBytes = 2 * kDim * sizeof(float);
  for (const auto& [totals, keys] : {std::pair{&few.backward, kShort}, std::pair{&many.backward, kLong}}) {
    totals->bytes_allocated -= keys * kSumBytes;
    totals->bytes_moved -= keys * (2 * kSumBytes + 2 * kRowBytes);
  }
  expect_alike("backward, but for the pass over all the keys' sums", few.backward, many.backward);
}

TEST_F(MetalChosenCounts, ATileLoadsEachKeyOnceAndARowTileMultipliesLittleButItsOwn) {
  for (const Choice choice : {Choice{.common = 512}, Choice{.common = 456}, Choice{.common = 352}, Choice{.common = 32},
                              Choice{.count = 128, .common = 114, .block = 4}}) {
    const Passes passes = count_passes(choice, true);
    const uint64_t in_union = choice.common + kTileQueries * (choice.count - choice.common);
    const uint64_t read = last_counts("attention").arguments[kK].read;
    EXPECT_EQ(read, kQueries / kTileQueries * in_union * choice.block * kRowBytes);
    EXPECT_GE(passes.forward.matrix_operations, choice.least_operations());
    EXPECT_LE(passes.forward.matrix_operations, choice.least_operations() * 105 / 100);
    const double least = static_cast<double>(choice.least_operations());
    std::cout << choice.common << " of " << choice.count
              << " entries in common: " << 1.0 * read / (kQueries * choice.count * choice.block * kRowBytes)
              << " loads of a key for each choice, " << passes.forward.matrix_operations / least << " and "
              << passes.backward.matrix_operations / least
              << " times the least matrix operations in the forward and the backward\n";
  }
}

}  // namespace
}  // namespace foveal::test
