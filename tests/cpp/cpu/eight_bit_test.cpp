// precision="8bit" on each instruction set's products. The Python tests cover the rounding, but reach neither Arm nor
// the emulated AMX.
#include <gmock/gmock.h>

#include <cmath>

#include "backends/cpu/forward/rounded_blocks.h"
#include "base/log.h"
#include "support/fixtures.h"
#include "support/softmax.h"

namespace foveal::test {
namespace {

using namespace expression;

class Cpu8Bit : public testing::TestWithParam<std::string> {
 protected:
  ~Cpu8Bit() override { set_num_threads(0); }

  void SetUp() override {
    if (cpu::chosen_isa().prefill_8bit == nullptr) GTEST_SKIP() << "no dot products of bytes";
  }

  Inputs make_inputs(int64_t dim, int64_t dim_v) {
    return {arrays_.normal(DType::float32, {1, 151, 2, dim}), arrays_.normal(DType::float32, {1, 803, 1, dim}),
            arrays_.normal(DType::float32, {1, 803, 1, dim_v})};
  }

  AttentionOutputs attend(const Inputs& x, AttentionOptions options) {
    const AttentionOutputs outputs{arrays_.make(DType::float32, {1, x.q.shape[1], 2, x.v.shape[3]}),
                                   arrays_.make(DType::float32, {1, 2, x.q.shape[1]})};
    options.precision = Precision::eight_bit;
    attention(x.q, x.k, x.v, outputs, options);
    EXPECT_THAT(last_kernel(), testing::HasSubstr("prefill_8bit"));
    return outputs;
  }

  /// Every fifth query is enough to meet each lane.
  void check(const Inputs& x, const AttentionOptions& options) {
    const AttentionOutputs outputs = attend(x, options);
    const DenseCall call{x, options};
    for (int64_t index = 0; index < 2; ++index) {
      const Head head(call, 0, index);
      for (Row row{0, 0, index}; row.query < x.q.shape[1]; row.query += 5) {
        const Softmax softmax = head.softmax(row);
        const Vector actual = load_row(outputs.out, row);
        double error = 0, size = 0;
        for (size_t c = 0; c < actual.size(); ++c) {
          double expected = 0;
          for (const Term& term : softmax.terms) expected += term.weight * (*term.value)[c];
          error += std::abs(actual[c] - expected), size += std::abs(expected);
        }
        ASSERT_LE(error, 0.05 * size) << "query " << row.query << ", head " << index;
        ASSERT_NEAR(load(*outputs.lse, {0, index, row.query}), softmax.lse, 0.03);
      }
    }
  }

  Arrays arrays_;
  ScopedSetting isa_setting_{"FOVEAL_CPU_ISA", GetParam()};
};

TEST_P(Cpu8Bit, RaggedHeadsInAWindow) {
  AttentionOptions options;
  options.window = {.left = 601, .right = 3};
  check(make_inputs(40, 33), options);
  check(make_inputs(136, 72), options);
}

TEST_P(Cpu8Bit, FunctionsSeeTheTrueScores) {
  const Inputs x = make_inputs(64, 64);
  fill(x.k, [&](const Index& at) { return load(x.k, at) + 0.5; });
  AttentionOptions options;
  options.score_mod = apply("tanh", {score()});
  options.mask_mod = key() != query();
  check(x, options);
}

/// Only some lanes outgrow their row max, and a row max that lags must not let the largest values overflow.
TEST_P(Cpu8Bit, ScoresThatRiseOrFall) {
  const Inputs x = make_inputs(64, 64);
  AttentionOptions options;
  options.score_mod = score() + key() * (query() % 7 - 2) * 0.03;
  check(x, options);
  fill(x.v, [](const Index&) { return 3e38; });
  const TensorView out = attend(x, options).out;
  for_each_index(out, [&](const Index& at) { ASSERT_NEAR(load(out, at) / 3e38, 1, 0.02); });
}

TEST_P(Cpu8Bit, TheTilingChangesNoBit) {
  const Inputs x = make_inputs(64, 64);
  AttentionOptions options;
  options.window = {.left = 601, .right = 3};
  const TensorView whole = attend(x, options).out;
  const ScopedSetting tiles("FOVEAL_TILES", "32x512");
  const TensorView parts = attend(x, options).out;
  for_each_index(whole, [&](const Index& at) { ASSERT_EQ(load(whole, at), load(parts, at)); });
}

TEST_P(Cpu8Bit, LongBfloat16SequencesTakeItInBoundedMemory) {
  for (const int64_t length : {140, 2048, 1 << 20}) {
    AttentionProblem problem{
        .batch = 40, .seq_q = length, .seq_k = length, .heads = 4, .kv_heads = 4, .dim = 128, .dim_v = 128};
    problem.dtype = DType::bfloat16;
    problem.precision = Precision::eight_bit;
    int64_t bytes = 0;
    for (const auto& sequence : cpu::plan_forward(problem, cpu::chosen_isa(), 16, std::nullopt).sequences) {
      EXPECT_EQ(sequence.family->name == "prefill_8bit", length > 140);
      if (sequence.shares_blocks) bytes += cpu::RoundedBlocks::bytes_for(problem, sequence);
    }
    EXPECT_EQ(bytes > 0, length == 2048);
    EXPECT_LE(bytes, cpu::RoundedBlocks::kMaxBytes);
  }
}

INSTANTIATE_TEST_SUITE_P(, Cpu8Bit, testing::ValuesIn(cpu::supported_isas()),
                         [](const auto& info) { return info.param + "_bytes"; });

}  // namespace
}  // namespace foveal::test
