// The cache and rotary operations through the C++ API, on arrays with random strides and no slack.
#include <gmock/gmock.h>

#include <cmath>

#include "support/fixtures.h"

namespace foveal::test {
namespace {

constexpr int64_t kPage = 5, kBlocks = 31, kKeys = 150;

/// The sequence's pages run backwards from the last block, and leave block 0 free.
int64_t slot_of(int64_t key) { return (kBlocks - 1 - key / kPage) * kPage + key % kPage; }

class Serving : public KernelTest {
 protected:
  Serving() { arrays_ = Arrays(Layout::scattered); }

  TensorView numbered(const std::vector<int64_t>& shape, const std::function<int64_t(const Index&)>& value) {
    const TensorView view = arrays_.make(DType::int64, shape);
    fill(view, [&](const Index& index) { return static_cast<double>(value(index)); });
    return view;
  }

  CacheSlots make_cache(const Sizes& s, DType stored, bool split) {
    const TensorView slots = numbered({kKeys}, [](const Index& index) { return slot_of(index[0]); });
    if (!split) {
      return {arrays_.make(stored, {kBlocks, kPage, s.kv_heads, s.dim}),
              arrays_.make(stored, {kBlocks, kPage, s.kv_heads, s.dim_v}), slots};
    }
    // The arrays have at most four axes, so the slots of a block and the x columns are cut from one.
    constexpr int64_t kX = 4;
    TensorView keys = arrays_.make(stored, {kBlocks, s.kv_heads, s.dim / kX, kPage * kX});
    keys.rank = 5;
    keys.shape[3] = kPage;
    keys.shape[4] = kX;
    keys.strides[4] = std::exchange(keys.strides[3], kX * keys.strides[3]);
    return {keys, arrays_.make(stored, {kBlocks, s.kv_heads, s.dim_v, kPage}), slots};
  }

  /// Attends to the whole cache, whose first page has gone by way of block 0, and compares with `dense`.
  std::string paged_fault(const Inputs& dense, const CacheSlots& cache) {
    copy_blocks({&cache.key_cache, 1}, {&cache.value_cache, 1},
                numbered({1, 2}, [](const Index& at) { return at[1] == 0 ? kBlocks - 1 : 0; }));
    const TensorView table =
        numbered({1, kKeys / kPage}, [](const Index& at) { return at[1] == 0 ? 0 : kBlocks - 1 - at[1]; });
    const int64_t queries = dense.q.shape[0], heads = dense.q.shape[1];
    const TensorView out = arrays_.make(dtype(), {queries, heads, dense.v.shape[2]}),
                     lse = arrays_.make(DType::float32, {heads, queries});
    PagedOptions options;
    static_cast<CacheOptions&>(options) = cache.options;
    options.cu_seqlens_q = arrays_.indices({0, queries});
    paged_attention(dense.q, cache.key_cache, cache.value_cache, table, arrays_.indices({kKeys}), {out, lse}, options);
    if (!arrays_.gaps_untouched()) return "a gap was written";
    AttentionOptions causal;
    causal.causal = true;
    return attention_fault({with_batch(dense.q), with_batch(dense.k), with_batch(dense.v)},
                           {with_batch(out), with_batch(lse)}, causal);
  }

  Inputs make_tokens(const Sizes& s, int64_t queries) {
    return {arrays_.normal(dtype(), {queries, s.heads, s.dim}), arrays_.normal(dtype(), {kKeys, s.kv_heads, s.dim}),
            arrays_.normal(dtype(), {kKeys, s.kv_heads, s.dim_v})};
  }

  static void write(const Inputs& x, const CacheSlots& cache) {
    const auto operation = cache.key_cache.rank == 5 ? reshape_and_cache : reshape_and_cache_flash;
    operation(x.k, x.v, cache.key_cache, cache.value_cache, cache.slot_mapping, cache.options, {});
  }

  RopeTables make_tables(int64_t pairs) {
    const RopeTables tables = {arrays_.make(DType::float32, {kKeys, pairs}),
                               arrays_.make(DType::float32, {kKeys, pairs})};
    rope_tables(tables);
    return tables;
  }

  static void expect_rounded(const TensorView& result, const std::function<double(const Index&)>& expected) {
    for_each_index(result, [&](const Index& index) {
      const double wanted = expected(index);
      ASSERT_NEAR(load(result, index), wanted, 2e-5 + std::abs(wanted) * epsilon(result.dtype))
          << testing::PrintToString(index);
    });
  }
};

FOVEAL_ON_EVERY_KERNEL(Serving);

const Sizes kSizes = {.heads = 4, .kv_heads = 2};

TEST_P(Serving, WritingCopyingAndAttending) {
  for (const bool split : {false, true}) {
    for (const int64_t queries : {1, 27}) {
      const Inputs x = make_tokens(kSizes, queries);
      const CacheSlots cache = make_cache(kSizes, dtype(), split);
      write(x, cache);
      EXPECT_EQ(paged_fault(x, cache), "") << split << ' ' << queries;
    }
  }
}

TEST_P(Serving, ARunOfSlotsIsTransposedIntoTheSplitLayout) {
  constexpr int64_t kFirst = 2, kTokens = 20, kSlots = 11, kColumns = 13;
  Arrays dense;
  const TensorView x = dense.normal(dtype(), {kTokens, 1, kColumns}),
                   values = dense.make(dtype(), {2, 1, kColumns, kSlots});
  TensorView keys = dense.make(dtype(), {2, 1, kColumns, kSlots});
  keys.rank = 5;
  keys.shape[4] = keys.strides[4] = 1;
  reshape_and_cache(x, x, keys, values, numbered({kTokens}, [](const Index& at) { return kFirst + at[0]; }));
  for_each_index(x, [&](const Index& at) {
    const int64_t slot = kFirst + at[0];
    ASSERT_EQ(load(values, {slot / kSlots, 0, at[2], slot % kSlots}), load(x, at));
  });
}

TEST_P(Serving, Fp8KeepsWhatItCanHold) {
  for (const DType stored : {DType::float8_e4m3, DType::float8_e5m2}) {
    const Inputs x = make_tokens(kSizes, stored == DType::float8_e4m3 ? 1 : 27);
    for (const TensorView& view : {x.k, x.v})
      fill(view, [&](const Index&) { return static_cast<double>(arrays_.draw(-8, 8)) / 4; });
    CacheSlots cache = make_cache(kSizes, stored, /*split=*/stored == DType::float8_e4m3);
    cache.options = {.k_scale = 0.25, .v_scale = arrays_.make(DType::float32, {kSizes.kv_heads})};
    fill(std::get<TensorView>(cache.options.v_scale), [](const Index& head) { return head[0] == 0 ? 2 : 0.5; });
    write(x, cache);
    EXPECT_EQ(paged_fault(x, cache), "");
  }
}

TEST_P(Serving, KeysAndValuesMayHaveTwoIntegerFormats) {
  const TensorView x = arrays_.normal(dtype(), {1, 1, 64}), out = arrays_.make(dtype(), {1, 1, 64});
  std::array<uint32_t, 32> key_row{}, value_row{};
  const TensorView keys(key_row.data(), DType::uint8, {1, 1, 1, cache_row_bytes(64, CacheDType::int8)});
  const TensorView values(value_row.data(), DType::uint8, {1, 1, 1, cache_row_bytes(64, CacheDType::int4)});
  const int32_t zero = 0, one = 1;
  const TensorView slots(&zero, DType::int32, {1}), table(&zero, DType::int32, {1, 1}),
      lengths(&one, DType::int32, {1});
  PagedOptions options;
  options.kv_cache_dtype = CacheDType::int8;
  options.v_cache_dtype = CacheDType::fp8_e4m3;
  EXPECT_THROW(reshape_and_cache_flash(x, x, keys, values, slots, options), std::invalid_argument);
  options.v_cache_dtype = CacheDType::int4;
  reshape_and_cache_flash(x, x, keys, values, slots, options);
  paged_attention(x, keys, values, table, lengths, {.out = out}, options);
  for_each_index(x, [&](const Index& index) { ASSERT_NEAR(load(out, index), load(x, index), 0.3); });
}

TEST_P(Serving, TheFusedCallCachesWhatTheNormGives) {
  const Sizes sizes = {.heads = 9, .kv_heads = 9, .dim = 16, .dim_v = 3};  // More heads than are turned at once
  const Inputs x = make_tokens(sizes, kKeys);
  const QkWeights weights = {arrays_.normal(dtype(), {sizes.dim}), arrays_.normal(DType::float32, {sizes.dim})};
  const RopeTables tables = make_tables(7);
  const CacheSlots cache = make_cache(sizes, dtype(), /*split=*/true);
  const TensorView q = arrays_.make(dtype(), shape_of(x.q));
  qk_norm_rope_and_cache({x.q, x.k}, x.v, weights, tables, cache, q);
  qk_norm_rope({x.q, x.k}, weights, tables, {x.q, x.k});
  for_each_index(q, [&](const Index& index) { ASSERT_EQ(load(q, index), load(x.q, index)); });
  EXPECT_EQ(paged_fault({slice(q, 0, kKeys - 9, kKeys), x.k, x.v}, cache), "");
}

TEST_P(Serving, RotatingAndItsGradient) {
  constexpr int64_t kPairs = 7;
  const TensorView x = arrays_.normal(dtype(), {2, 3, 11, kSizes.dim}), out = arrays_.make(dtype(), shape_of(x));
  const RopeTables tables = make_tables(kPairs);
  for (const double direction : {1, -1}) {
    (direction > 0 ? rope : rope_backward)(x, tables, out, {.pairing = Pairing::interleaved}, {});
    expect_rounded(out, [&](const Index& at) {
      const int64_t pair = at[3] / 2;
      const double angle =
          pair >= kPairs ? 0
                         : direction * static_cast<double>(at[1]) * std::pow(1e4, -static_cast<double>(pair) / kPairs);
      return load(x, at) * std::cos(angle) +
             load(x, {at[0], at[1], at[2], at[3] ^ 1}) * std::sin(at[3] % 2 == 0 ? -angle : angle);
    });
  }
  EXPECT_TRUE(arrays_.gaps_untouched());
}

TEST_P(Serving, TheNormAndItsGradients) {
  constexpr int64_t kTokens = 9, kDim = 21;
  const auto head = [&] { return arrays_.normal(dtype(), {kTokens, 1, kDim}); };
  const TensorView x = head(), upstream = head(), weight = arrays_.normal(dtype(), {kDim});
  const QkViews outputs = {head(), head()};
  const NormGradients gradients = {{head(), head()}, {.q = arrays_.make(DType::float32, {kDim})}};
  qk_norm_rope({x, x}, {.q = weight}, make_tables(0), outputs);
  qk_norm_rope_backward({x, x}, {.q = weight}, make_tables(0), {upstream, upstream}, gradients);

  const auto sum = [](int64_t count, const std::function<double(int64_t)>& term) {
    double total = 0;
    for (int64_t i = 0; i < count; ++i) total += term(i);
    return total;
  };
  const auto size = [&](int64_t t) {
    return std::sqrt(sum(kDim, [&](int64_t c) { return std::pow(load(x, {t, 0, c}), 2); }) / kDim + 1e-6);
  };
  const auto normed = [&](int64_t t, int64_t c) { return load(x, {t, 0, c}) / size(t); };
  const auto weighted = [&](int64_t t, int64_t c) { return load(upstream, {t, 0, c}) * load(weight, {c}); };
  expect_rounded(outputs.q, [&](const Index& at) { return normed(at[0], at[2]) * load(weight, {at[2]}); });
  expect_rounded(gradients.inputs.q, [&](const Index& at) {
    const double along = sum(kDim, [&](int64_t c) { return weighted(at[0], c) * normed(at[0], c); }) / kDim;
    return (weighted(at[0], at[2]) - normed(at[0], at[2]) * along) / size(at[0]);
  });
  expect_rounded(gradients.inputs.k, [&](const Index& at) { return load(upstream, at); });
  expect_rounded(gradients.weights.q.value_or(x), [&](const Index& at) {
    return sum(kTokens, [&](int64_t t) { return load(upstream, {t, 0, at[0]}) * normed(t, at[0]); });
  });
  EXPECT_TRUE(arrays_.gaps_untouched());
}

TEST(PagedAttention, RefusesWhatOnlyCppCanAskFor) {
  Arrays arrays;
  const TensorView q = arrays.normal(DType::float32, {1, 1, 4}), cache = arrays.normal(DType::float32, {1, 1, 1, 4});
  const TensorView out = arrays.make(DType::float32, {1, 1, 4}), table = with_batch(arrays.indices({0})),
                   lengths = arrays.indices({1});
  PagedOptions options;
  options.align = Align::top_left;
  EXPECT_THAT([&] { paged_attention(q, cache, cache, table, lengths, {out}, options); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("align must be bottom_right")));
  EXPECT_THAT([&] { paged_attention(q, cache, cache, table, lengths, {.out = out, .saved = out}); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("saved must be empty")));
}

}  // namespace
}  // namespace foveal::test
