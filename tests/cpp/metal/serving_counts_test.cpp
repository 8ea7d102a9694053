// The bytes that the Metal cache and rotary kernels move, as the simulator counts them. docs/internals/metal.md quotes
// what these tests print.
#include <gtest/gtest.h>

#include <iostream>

#include "base/log.h"
#include "base/numbers.h"
#include "metal_sim/device.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using metal_sim::last_counts;

constexpr int64_t kHeads = 32, kKvHeads = 8, kDim = 128, kPage = 16, kTokens = 1024;
constexpr uint64_t kHeadBytes = 2 * kDim;
/// The attention kernel's buffers, and that of the keys in attend_to_prefixes.
constexpr int kPartials = 3, kK = 8, kV = 9, kSharedK = 4;

/// What the last launch of the kernel read from both caches.
uint64_t cache_bytes(std::string_view kernel) {
  const int keys = kernel == "attention" ? kK : kSharedK;
  return last_counts(kernel).arguments[keys].read + last_counts(kernel).arguments[keys + 1].read;
}

/// What the last launches of these kernels read and wrote.
uint64_t bytes_moved(const std::vector<const char*>& kernels) {
  uint64_t moved = 0;
  for (const char* kernel : kernels) {
    const auto& arguments = last_counts(kernel).arguments;
    // The first is the parameters, which are constants.
    for (size_t i = 1; i < arguments.size(); ++i) moved += arguments[i].read + arguments[i].written;
  }
  return moved;
}

class MetalServingCounts : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = metal_sim::why_unavailable()) GTEST_SKIP() << *reason;
  }

  TensorView zeros(const std::vector<int64_t>& shape) { return arrays_.zeros(DType::bfloat16, shape); }

  CacheSlots make_cache(int64_t slots, bool split) {
    const int64_t blocks = slots / kPage;
    const TensorView mapping = arrays_.make(DType::int32, {kTokens});
    fill(mapping, [](const Index& token) { return static_cast<double>(token[0] ^ kPage); });
    if (split) return {zeros({blocks, kKvHeads, kDim / 8, kPage, 8}), zeros({blocks, kKvHeads, kDim, kPage}), mapping};
    return {zeros({blocks, kPage, kKvHeads, kDim}), zeros({blocks, kPage, kKvHeads, kDim}), mapping};
  }

  /// Holds the last launches of these kernels to `needed` bytes, and the first one's loads from `inputs` to vectors.
  static void expect_lean(const std::string& what, const std::vector<const char*>& kernels, uint64_t needed,
                          const std::vector<int>& inputs) {
    const uint64_t moved = bytes_moved(kernels);
    uint64_t narrowest = UINT64_MAX;
    for (const int input : inputs) {
      const auto& traffic = last_counts(kernels[0]).arguments[input];
      narrowest = std::min(narrowest, traffic.read / std::max<uint64_t>(traffic.loads, 1));
    }
    EXPECT_GE(moved, needed) << what;
    EXPECT_LE(moved, needed * 11 / 10) << what;
    EXPECT_GE(narrowest, 8) << what;
    std::cout << what << " (" << last_kernel() << "): " << moved << " bytes of " << needed << " needed, " << narrowest
              << " a load\n";
  }

  Arrays arrays_;

 private:
  ScopedSetting backend_{"FOVEAL_BACKEND", "metal-sim"};
};

TEST_F(MetalServingCounts, DecodingOneLongSequence) {
  constexpr int64_t kKeys = 4096;
  for (const bool split : {false, true}) {
    const CacheSlots cache = make_cache(kKeys, split);
    const TensorView table = arrays_.make(DType::int32, {1, kKeys / kPage});
    fill(table, [](const Index& at) { return static_cast<double>(at[1] ^ 1); });
    paged_attention(zeros({1, kHeads, kDim}), cache.key_cache, cache.value_cache, table, arrays_.indices({kKeys}),
                    {zeros({1, kHeads, kDim})});
    expect_lean(split ? "split decode" : "decode", {"attention", "combine_splits"},
                2 * (kKeys * kKvHeads + kHeads) * kHeadBytes, {kK, kV});
    // A threadgroup that had keys leaves a row and its statistics for each head of its group.
    const uint64_t groups =
        last_counts("attention").arguments[kPartials].written / (kHeads / kKvHeads * (kDim + 4) * sizeof(float));
    EXPECT_GE(groups, 64);
    std::cout << groups << " threadgroups\n";
  }
}

TEST_F(MetalServingCounts, DecodingFromAnIntegerCache) {
  const ScopedSetting unchecked("FOVEAL_METAL_SIM_CHECK", "0");
  constexpr int64_t kKeys = 4096, kPages = kKeys / kPage;
  const TensorView table = arrays_.make(DType::int32, {1, kPages});
  fill(table, [](const Index& at) { return static_cast<double>(at[1] ^ 1); });
  for (const CacheDType format : {CacheDType::int8, CacheDType::int4}) {
    const int64_t row = cache_row_bytes(kDim, format);
    const auto cache = [&] { return arrays_.make(DType::uint8, {kPages, kPage, 1, row}); };
    PagedOptions options;
    options.kv_cache_dtype = format;
    for (const int64_t heads : {4, 8}) {
      paged_attention(zeros({1, heads, kDim}), cache(), cache(), table, arrays_.indices({kKeys}),
                      {zeros({1, heads, kDim})}, options);
      const uint64_t needed = 2 * kKeys * row, moved = bytes_moved({"attention", "combine_splits"});
      EXPECT_EQ(cache_bytes("attention"), needed);
      EXPECT_LE(moved, needed * 115 / 100);
      std::cout << heads << " query heads (" << last_kernel() << "): " << moved << " bytes of " << needed
                << " needed\n";
    }
  }
}

TEST_F(MetalServingCounts, MlaReadsAKeyOnceForEvery32Rows) {
  constexpr int64_t kKeys = 48, kKeyDim = 576, kValueDim = 512;
  const TensorView keys = zeros({2 * kKeys / kPage, kPage, 1, kKeyDim});
  TensorView values = keys;
  values.shape[3] = kValueDim;
  const TensorView table = arrays_.make(DType::int32, {2, kKeys / kPage});
  fill(table, [](const Index& at) { return static_cast<double>(2 * at[1] + at[0]); });
  struct Case {
    int64_t heads, first_queries, second_queries;
  };
  for (const auto [heads, first, second] : {Case{8, 1, 1}, {8, 1, 3}, {16, 2, 1}, {32, 1, 1}, {16, 4, 4}}) {
    PagedOptions options;
    options.cu_seqlens_q = arrays_.indices({0, first, first + second});
    options.causal = false;
    paged_attention(zeros({first + second, heads, kKeyDim}), keys, values, table, arrays_.indices({kKeys, kKeys}),
                    {zeros({first + second, heads, kValueDim})}, options);
    const uint64_t tiles = ceil_div(heads * first, 32) + ceil_div(heads * second, 32);
    EXPECT_EQ(cache_bytes("attention"), tiles * kKeys * kKeyDim * 2) << heads << " heads, " << last_kernel();
  }
}

TEST_F(MetalServingCounts, SharedPagesAreReadOnceForEachTile) {
  const ScopedSetting unchecked("FOVEAL_METAL_SIM_CHECK", "0");
  constexpr int64_t kPages = 20, kGroupHeads = kHeads / kKvHeads;
  // Sequences 0, 2, 4... share one prefix and the odd ones a longer, and then each has a page of its own.
  constexpr int64_t kPrefixPages[] = {17, 19};
  struct Case {
    int64_t batch, queries, dim, reads;
  };
  for (const auto [batch, queries, dim, reads] :
       {Case{64, 1, 128, 1}, {16, 4, 128, 1}, {66, 1, 128, 2}, {128, 1, 64, 1}}) {
    const CacheSlots cache = {zeros({2 * kPages + batch, kPage, 1, dim}), zeros({2 * kPages + batch, kPage, 1, dim})};
    const TensorView table = arrays_.make(DType::int32, {batch, kPages}), lengths = arrays_.make(DType::int32, {batch});
    fill(table, [&](const Index& at) {
      return static_cast<double>(at[1] < kPrefixPages[at[0] % 2] ? 2 * at[1] + at[0] % 2 : 2 * kPages + at[0]);
    });
    fill(lengths, [&](const Index& at) { return static_cast<double>((kPrefixPages[at[0] % 2] + 1) * kPage); });
    PagedOptions options;
    options.share_prefixes = true;
    if (queries > 1) {
      options.cu_seqlens_q = arrays_.make(DType::int32, {batch + 1});
      fill(*options.cu_seqlens_q, [each = queries](const Index& at) { return static_cast<double>(at[0] * each); });
    }
    const std::vector<int64_t> shape = {batch * queries, kGroupHeads, dim};
    paged_attention(zeros(shape), cache.key_cache, cache.value_cache, table, lengths, {zeros(shape)}, options);
    const uint64_t page_bytes = 2 * kPage * dim * size_of(DType::bfloat16);
    EXPECT_EQ(cache_bytes("attend_to_prefixes"), reads * (kPrefixPages[0] + kPrefixPages[1]) * page_bytes) << batch;
    // A packed call ends with its pass for prompts, whose counts replace those of the first.
    EXPECT_EQ(cache_bytes("attention"), queries > 1 ? 0 : batch * page_bytes) << batch;
  }
}

TEST_F(MetalServingCounts, WritesAndRotations) {
  constexpr int kFirst = 6, kSecond = 10;
  constexpr uint64_t kKeyBytes = 2 * kTokens * kKvHeads * kHeadBytes, kQueryBytes = 2 * kTokens * kHeads * kHeadBytes;
  const auto expect = [](const char* what, uint64_t needed) {
    expect_lean(what, {"rewrite_tokens"}, needed, {kFirst, kSecond});
  };
  const QkViews x = {zeros({kTokens, kHeads, kDim}), zeros({kTokens, kKvHeads, kDim})};
  const TensorView v = zeros({kTokens, kKvHeads, kDim});
  const CacheSlots flash = make_cache(kTokens, false), split = make_cache(kTokens, true);
  reshape_and_cache_flash(x.k, v, flash.key_cache, flash.value_cache, flash.slot_mapping);
  expect("flash write", 2 * kKeyBytes);
  reshape_and_cache(x.k, v, split.key_cache, split.value_cache, split.slot_mapping);
  expect("split write", 2 * kKeyBytes);

  const RopeTables tables = {arrays_.normal(DType::float32, {kTokens, kDim / 2}),
                             arrays_.normal(DType::float32, {kTokens, kDim / 2})};
  constexpr uint64_t kTableBytes = kTokens * kDim * sizeof(float);
  const QkViews out = {zeros(shape_of(x.q)), zeros(shape_of(x.k))};
  rope_qk(x, tables, out);
  expect("rope_qk", kQueryBytes + kKeyBytes + kTableBytes);
  qk_norm_rope_and_cache(x, v, {zeros({kDim}), zeros({kDim})}, tables, flash, out.q);
  expect("fused", kQueryBytes + 2 * kKeyBytes + kTableBytes);
}

}  // namespace
}  // namespace foveal::test
