// Chosen keys on the CPU: query tiles of one query and of several, and the backward's ranges of keys.
#include <gmock/gmock.h>

#include <stdexcept>

#include "base/log.h"
#include "base/numbers.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using namespace expression;
using testing::HasSubstr;

class CpuChosen : public KernelTest {
 protected:
  ~CpuChosen() override { set_num_threads(0); }

  /// Unsorted, with repeats and filler. A query has this many entries of its own, and shares the rest with all others.
  AttentionOptions choose(const Sizes& s, int64_t count, int64_t own, int64_t block = 1) {
    AttentionOptions options;
    const int64_t blocks = ceil_div(s.seq_k, block);
    const TensorView lists =
        arrays_.make(block == 1 ? DType::int32 : DType::int64, {s.batch, s.seq_q, s.kv_heads, count});
    fill(lists,
         [&](const Index& at) { return at[3] < own ? arrays_.draw(-2, blocks - 1) : (at[3] * 37 + at[2]) % blocks; });
    options.indices = lists;
    options.index_block = block;
    return options;
  }
};

TEST_P(CpuChosen, LikeChoicesShareATileAndUnrelatedOnesDoNot) {
  const Sizes alike = {.batch = 1, .seq_q = 37, .heads = 2, .kv_heads = 2};
  EXPECT_EQ(backward_fault(make_inputs(alike), choose(alike, 70, 1)), "");
  EXPECT_THAT(last_kernel(), HasSubstr("prefill"));
  const Sizes unrelated = {.batch = 1, .seq_q = 5, .seq_k = 1100, .heads = 3, .dim = 33};
  EXPECT_EQ(backward_fault(make_inputs(unrelated), choose(unrelated, 70, 70)), "");
  EXPECT_THAT(last_kernel(), HasSubstr("decode"));
}

TEST_P(CpuChosen, EveryOptionSeesTheKeysOwnPlaces) {
  for (const int64_t queries : {1, 21}) {
    const Sizes s = {.batch = 1, .seq_q = queries, .heads = 3, .dim = 5, .dim_v = 3};
    const TensorView bias = arrays_.normal(DType::float32, {s.seq_k});
    AttentionOptions options = choose(s, 20, 1, 4);
    options.mask = arrays_.normal(dtype(), {queries, s.seq_k});
    options.mask_mod = (query() + key()) % 5 != 0;
    options.score_mod = score() + read(bias, {key()});
    options.alibi_slopes = arrays_.normal(DType::float32, {3}, 0.01);
    options.causal = true;
    options.window.left = 120;
    options.dropout_p = 0.2;
    options.seed = uint64_t{1};
    EXPECT_EQ(backward_fault(make_inputs(s), options, true, {bias}), "") << queries;
  }
}

TEST_P(CpuChosen, ThreadsDivideTheKeys) {
  set_num_threads(3);
  const Sizes s = {.batch = 1, .seq_q = 40, .seq_k = 400, .heads = 4, .dim = 20, .dim_v = 4};
  EXPECT_EQ(backward_fault(make_inputs(s), choose(s, 110, 10)), "");
  EXPECT_THAT(last_kernel(), HasSubstr("split"));
}

TEST_P(CpuChosen, OnlyAChosenKeyCanBeAFault) {
  const Sizes s = {.batch = 1, .seq_q = 2, .dim = 2, .dim_v = 2};
  AttentionOptions options = choose(s, 3, 0);
  options.score_mod = score() + read(arrays_.normal(DType::float32, {75}), {key()});
  const Inputs inputs = make_inputs(s);
  EXPECT_EQ(fault(inputs, options), "");
  store(*options.indices, {0, 1, 0, 1}, 75);
  EXPECT_THROW(fault(inputs, options), std::out_of_range);
}

FOVEAL_ON_EVERY_KERNEL(CpuChosen);

}  // namespace
}  // namespace foveal::test
