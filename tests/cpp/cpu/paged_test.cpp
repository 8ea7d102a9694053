// The CPU's own paths for paged caches: shared prefixes, and decoding by bfloat16 dot products.
#include <gmock/gmock.h>

#include <cmath>
#include <vector>

#include "backends/cpu/forward/plan.h"
#include "base/log.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using namespace expression;
using testing::HasSubstr;

constexpr int64_t kPage = 16;

class CpuPaged : public KernelTest {
 protected:
  /// Sequence b has its own pages from shared_pages[b] on, and before them those of sequence 0. The caches hold small
  /// multiples of 1/4, which every dtype can.
  std::string paged_fault(const Sizes& s, const std::vector<int64_t>& shared_pages, DType stored,
                          const PagedOptions& given = {}) {
    const int64_t pages = ceil_div(s.seq_k, kPage), blocks = s.batch * pages;
    const auto block_of = [&](int64_t b, int64_t page) {
      return blocks - 1 - (page < shared_pages[b] ? 0 : b * pages) - page;
    };
    const Inputs x = make_inputs(s);
    const CacheSlots cache{arrays_.make(stored, {blocks, kPage, s.kv_heads, s.dim}),
                           arrays_.make(stored, {blocks, kPage, s.kv_heads, s.dim_v}),
                           arrays_.make(DType::int64, {s.seq_k})};
    PagedOptions options = given;
    if (is_float8(stored)) options.k_scale = 0.75, options.v_scale = 0.5;
    for (const auto& [tensor, scale] : {std::pair{x.k, 0.75}, {x.v, 0.5}}) {
      fill(tensor, [&, scale = scale](const Index& at) {
        const int64_t slot = block_of(at[0], at[1] / kPage) * kPage + at[1] % kPage;
        return scale * std::round(8 * std::sin(slot * (at[3] + 1.7) + at[2] + scale)) / 4;
      });
    }
    for (int64_t b = 0; b < s.batch; ++b) {
      fill(cache.slot_mapping, [&](const Index& at) { return block_of(b, at[0] / kPage) * kPage + at[0] % kPage; });
      reshape_and_cache_flash(tokens_of(slice(x.k, 0, b, b + 1)), tokens_of(slice(x.v, 0, b, b + 1)), cache.key_cache,
                              cache.value_cache, cache.slot_mapping, options, {});
    }
    const TensorView table = arrays_.make(DType::int32, {s.batch, pages}),
                     lengths = arrays_.make(DType::int32, {s.batch});
    fill(table, [&](const Index& at) { return block_of(at[0], at[1]); });
    fill(lengths, static_cast<double>(s.seq_k));
    options.cu_seqlens_q = arrays_.make(DType::int32, {s.batch + 1});
    fill(*options.cu_seqlens_q, [&](const Index& at) { return at[0] * s.seq_q; });
    options.share_prefixes = true;

    const TensorView out = arrays_.make(dtype(), {s.batch, s.seq_q, s.heads, s.dim_v});
    paged_attention(tokens_of(x.q), cache.key_cache, cache.value_cache, table, lengths, {tokens_of(out)}, options);
    AttentionOptions dense;
    static_cast<CommonOptions&>(dense) = options;
    if (dense.indices) dense.indices = with_batch(*dense.indices);
    return attention_fault(x, {out}, dense);
  }

  /// Joins the first two axes of a contiguous array.
  static TensorView tokens_of(TensorView view) {
    view.shape[1] *= view.shape[0];
    for (int axis = 0; axis < 3; ++axis)
      view.shape[axis] = view.shape[axis + 1], view.strides[axis] = view.strides[axis + 1];
    view.rank = 3;
    return view;
  }
};

TEST_P(CpuPaged, DecodingTakesAnyRowsColumnsAndCache) {
  const std::pair<Sizes, DType> cases[] = {
      {{.batch = 1, .seq_q = 1, .seq_k = 139, .heads = 3, .kv_heads = 3, .dim = 33, .dim_v = 70}, dtype()},
      {{.batch = 1, .seq_q = 3, .seq_k = 21, .heads = 2, .dim = 130, .dim_v = 1}, DType::float8_e4m3},
      {{.batch = 1, .seq_q = 1, .seq_k = 30, .heads = 19, .dim = 64, .dim_v = 97}, DType::float8_e5m2}};
  for (const auto& [sizes, stored] : cases) EXPECT_EQ(paged_fault(sizes, {0}, stored), "") << stored;
}

TEST_P(CpuPaged, ChosenKeysAreFoundThroughTheTable) {
  PagedOptions options;
  options.indices = arrays_.make(DType::int32, {1, 40});
  fill(*options.indices, [&](const Index&) { return arrays_.draw(-1, 138); });
  for (const int64_t queries : {1, 20}) {
    EXPECT_EQ(paged_fault({.batch = 1, .seq_q = queries, .seq_k = 139, .dim = 33}, {0}, DType::float8_e4m3, options),
              "");
  }
}

TEST_P(CpuPaged, NestedPrefixesKeepEachRowsOwnOptions) {
  // Four sequences share a prefix as one tile of prefill, and then two go on together, in a tile of decode.
  const Sizes sizes{.batch = 5, .seq_q = 2, .seq_k = 300, .heads = 3, .dim = 4, .dim_v = 3};
  PagedOptions options;
  options.window.left = 280;
  options.alibi_slopes = arrays_.normal(DType::float32, {sizes.batch, sizes.heads}, 0.01);
  options.score_mod = score() + apply("sin", {batch() + 2 * head() + query() * key()});
  options.mask_mod = key() != 290 + batch();
  for (const DType stored : {dtype(), DType::float8_e4m3}) {
    EXPECT_EQ(paged_fault(sizes, {0, 9, 0, 18, 9}, stored, options), "");
    EXPECT_THAT(last_kernel(), HasSubstr("shared"));
  }
}

FOVEAL_ON_EVERY_KERNEL(CpuPaged);

TEST(CpuSharedPrefixes, EachPageIsReadOnce) {
  // Even sequences share 40 pages, odd ones 20, and every fourth 10 more. The rest of the 64 are their own.
  constexpr int64_t kBatch = 16, kPages = 64, kHeads = 8;
  std::vector<int32_t> table;
  for (int32_t b = 0; b < kBatch; ++b) {
    for (int32_t page = 0; page < kPages; ++page) {
      const int32_t owner = page < (b % 2 == 0 ? 40 : 20) ? b % 2 : b % 4 == 1 && page < 30 ? 1 : b;
      table.push_back(owner * int32_t{kPages} + page);
    }
  }
  const int32_t length = kPages * kPage;
  AttentionProblem problem{
      .batch = kBatch, .seq_q = 1, .seq_k = length, .heads = kHeads, .kv_heads = 1, .dim = 64, .dim_v = 64};
  problem.paging = {.table = {table.data(), DType::int32, kPages, 0, 0, 1},
                    .seq_lens = {&length},
                    .blocks = kBatch * kPages,
                    .page = kPage,
                    .share_prefixes = true};
  const auto plan = cpu::plan_forward(problem, cpu::available_isas().front(), 1, std::nullopt);
  int64_t keys = 0, scores = 0;
  for (int64_t index = 0; index < plan.work_tiles; ++index) {
    const cpu::WorkTile work = plan.work_tile(index);
    keys += work.end_key - work.first_key;
    scores += (work.end_key - work.first_key) * work.rows;
  }
  std::ranges::sort(table);
  EXPECT_EQ(keys, (std::unique(table.begin(), table.end()) - table.begin()) * kPage);
  EXPECT_EQ(scores, kBatch * kHeads * length);
}

}  // namespace
}  // namespace foveal::test
