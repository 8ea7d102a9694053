// Each instruction set's products on the codes of int8 and int4 caches. They are compared with the portable kernel,
// which dequantises to float32, and which the Python tests hold to the format.
#include <gmock/gmock.h>

#include <cmath>

#include "backends/cpu/isa/isa.h"
#include "base/log.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

class CpuIntegerDecode : public testing::TestWithParam<std::string> {
 protected:
  void check(CacheDType keys, CacheDType values, const Sizes& s) {
    PagedOptions options;
    options.kv_cache_dtype = keys;
    options.v_cache_dtype = values;
    // The cache ends with the last key, so that the sanitizer sees a read past it.
    const TensorView k = arrays_.make(DType::uint8, {1, s.seq_k, s.kv_heads, cache_row_bytes(s.dim, keys)});
    const TensorView v = arrays_.make(DType::uint8, {1, s.seq_k, s.kv_heads, cache_row_bytes(s.dim_v, values)});
    const TensorView slots = arrays_.make(DType::int32, {s.seq_k});
    fill(slots, [](const Index& at) { return at[0]; });
    reshape_and_cache_flash(arrays_.normal(DType::float32, {s.seq_k, s.kv_heads, s.dim}),
                            arrays_.normal(DType::float32, {s.seq_k, s.kv_heads, s.dim_v}), k, v, slots, options);

    const TensorView q = arrays_.normal(DType::float32, {1, s.heads, s.dim});
    const auto attend = [&](const std::string& isa) {
      const ScopedSetting setting("FOVEAL_CPU_ISA", isa);
      const TensorView out = arrays_.make(DType::float32, {1, s.heads, s.dim_v});
      paged_attention(q, k, v, with_batch(arrays_.indices({0})), arrays_.indices({s.seq_k}), {out}, options);
      return out;
    };
    const TensorView expected = attend("portable"), out = attend(GetParam());
    EXPECT_THAT(last_kernel(), testing::HasSubstr("decode_int"));
    for (int64_t head = 0; head < s.heads; ++head) {
      double error = 0, size = 0;
      for (int64_t c = 0; c < s.dim_v; ++c) {
        error += std::abs(load(out, {0, head, c}) - load(expected, {0, head, c}));
        size += std::abs(load(expected, {0, head, c}));
      }
      const bool both_int8 = keys == CacheDType::int8 && values == CacheDType::int8;
      EXPECT_LE(error, (both_int8 ? 0.004 : 0.015) * size) << "head " << head << " of " << s.heads;
    }
  }

  Arrays arrays_;
};

TEST_P(CpuIntegerDecode, AnyFormatsRowsAndColumns) {
  const ScopedSetting setting("FOVEAL_CPU_ISA", GetParam());
  if (cpu::chosen_isa().decode_int == nullptr) GTEST_SKIP() << "no dot products of bytes";
  for (const CacheDType keys : {CacheDType::int8, CacheDType::int4}) {
    for (const CacheDType values : {CacheDType::int8, CacheDType::int4}) {
      check(keys, values, {.seq_k = 67, .heads = 3, .kv_heads = 3, .dim = 128, .dim_v = 128});
      check(keys, values, {.seq_k = 27, .heads = 14, .kv_heads = 2, .dim = 150, .dim_v = 224});
      check(keys, values, {.seq_k = 530, .heads = 2, .dim = 64, .dim_v = 32});
      check(keys, values, {.seq_k = 9, .heads = 31, .dim = 32, .dim_v = 32});
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CpuIntegerDecode, testing::ValuesIn(cpu::supported_isas()),
                         [](const auto& info) { return info.param + "_codes"; });

}  // namespace
}  // namespace foveal::test
