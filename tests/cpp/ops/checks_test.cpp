// The exceptions of the C++ API, and the faults that only a C++ caller can make. tests/ops/attention/test_errors.py has
// the rest.
#include <gmock/gmock.h>

#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "support/fixtures.h"

namespace foveal::test {
namespace {

template <class Error = std::invalid_argument>
auto refuses(const std::string& message) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(message));
}

class Checks : public testing::Test {
 protected:
  auto call() {
    return [this] { attention(q_, k_, v_, outputs_, options_); };
  }

  /// However a call is refused, it has written nothing.
  void TearDown() override {
    for_each_index(out_, [&](const Index& index) { ASSERT_EQ(load(out_, index), Arrays::kPoison); });
  }

  Arrays arrays_;
  TensorView q_ = arrays_.normal(DType::float32, {2, 3, 4, 8});
  TensorView k_ = arrays_.normal(DType::float32, {2, 5, 2, 8});
  TensorView v_ = arrays_.normal(DType::float32, {2, 5, 2, 8});
  const TensorView out_ = arrays_.make(DType::float32, {2, 3, 4, 8});
  const TensorView lse_ = arrays_.make(DType::float32, {2, 4, 3});
  AttentionOutputs outputs_{out_, lse_};
  AttentionOptions options_;
};

TEST_F(Checks, AMessageGivesTheOperationTheRuleAndTheValues) {
  k_.shape[2] = v_.shape[2] = 3;
  EXPECT_THAT(call(), refuses("attention: kv_heads must divide heads, but q [2, 3, 4, 8] has 4 heads and "
                              "k [2, 5, 3, 8] has 3"));
}

TEST_F(Checks, AViewLeftEmpty) {
  v_ = {};
  EXPECT_THAT(call(), refuses("v [] has elements, but its data is null"));
}

TEST_F(Checks, MisalignedData) {
  k_.data = static_cast<char*>(k_.data) + 2;
  EXPECT_THAT(call(), refuses("k must be aligned to its 4-byte elements"));
}

TEST_F(Checks, ANegativeSize) {
  q_.shape[1] = -3;
  EXPECT_THAT(call(), refuses("q has a negative size: [2, -3, 4, 8]"));
}

TEST_F(Checks, AnImpossibleRank) {
  for (const int rank : {-1, 9}) {
    q_.rank = rank;
    EXPECT_THAT(call(), refuses(concat("q may have up to 8 axes, but has ", rank)));
  }
}

TEST_F(Checks, AnotherDevice) {
  options_.sinks = TensorView(q_.data, DType::float32, {4}, {DeviceType::cuda, 1});
  EXPECT_THAT(call(), refuses("sinks must be on the device of q, cpu, but is on cuda:1"));
}

TEST_F(Checks, TheDtypeAndShapeOfTheLse) {
  outputs_.lse = arrays_.make(DType::float16, {2, 4, 3});
  EXPECT_THAT(call(), refuses("lse must be float32, but is float16"));
  outputs_.lse = arrays_.make(DType::float32, {2, 3, 4});
  EXPECT_THAT(call(), refuses("lse must be [batch, heads, seq_q] = [2, 4, 3], but is [2, 3, 4]"));
}

TEST_F(Checks, AnLseThatOverlaps) {
  outputs_.lse->data = out_.data;
  EXPECT_THAT(call(), refuses("out must not overlap lse"));
  outputs_.lse->data = v_.data;
  EXPECT_THAT(call(), refuses("lse must not overlap an input, but shares memory with v"));
  outputs_.lse = lse_;
  outputs_.lse->strides[1] = 0;
  EXPECT_THAT(call(), refuses("the elements of lse must not share memory"));
}

TEST_F(Checks, InPlace) {
  q_ = out_;
  EXPECT_THAT(call(), refuses("out must not overlap an input, but shares memory with q"));
}

TEST_F(Checks, ExtremeIntegers) {
  options_.q_offset = std::numeric_limits<int64_t>::min();
  EXPECT_THAT(call(), refuses("q_offset must lie from -268435456 to 268435456"));
  options_.window.left = std::numeric_limits<int64_t>::min();
  EXPECT_THAT(call(), refuses("the left side of window must not be negative"));
}

TEST_F(Checks, AKeyRangeOutOfRange) {
  options_.key_end = arrays_.indices({5, 6});
  EXPECT_THAT(call(), refuses<std::out_of_range>("key_end must lie from 0 to 5, but key_end[1] is 6"));
}

TEST_F(Checks, BoundariesThatFall) {
  const TensorView tokens = arrays_.normal(DType::float32, {6, 4, 8}), out(out_.data, DType::float32, {6, 4, 8});
  const TensorView good = arrays_.indices({0, 2, 6}), bad = arrays_.indices({0, 4, 3}, DType::int64);
  EXPECT_THAT([&] { attention_varlen(tokens, tokens, tokens, good, bad, {out}); },
              refuses<std::out_of_range>("cu_seqlens_k must not fall, but cu_seqlens_k[1] is 4"));
}

TEST_F(Checks, AMergeOfNothing) {
  EXPECT_THAT([&] { merge_attention({}, {}, outputs_); }, refuses("at least 1, but have 0 and 0"));
}

TEST_F(Checks, AMergeInPlace) {
  const std::vector outs{q_, out_}, lses(2, arrays_.normal(DType::float32, {2, 4, 3}));
  EXPECT_THAT([&] { merge_attention(outs, lses, outputs_); }, refuses("shares memory with outs[1]"));
}

TEST_F(Checks, MalformedTiles) {
  const ScopedSetting tiles("FOVEAL_TILES", "64x-1");
  EXPECT_THAT(call(), refuses("FOVEAL_TILES must be queries x keys"));
}

TEST_F(Checks, DropoutWithoutASeed) {
  options_.dropout_p = 0.5;
  EXPECT_THAT(call(), refuses("dropout_p is 0.5, so seed must be set"));
}

TEST_F(Checks, ADropoutProbabilityOutOfRange) {
  for (const double probability : {-0.5, 1.5, std::numeric_limits<double>::quiet_NaN()}) {
    options_.dropout_p = probability;
    EXPECT_THAT(call(), refuses("dropout_p must be a number from 0 to 1, but is "));
  }
}

TEST_F(Checks, WhereTheForwardSaves) {
  outputs_.saved = lse_;
  EXPECT_THAT(call(), refuses("saved must be [batch, heads, seq_q, kSavedPerRow] = [2, 4, 3, 2], but is [2, 4, 3]"));
  outputs_.saved = TensorView(out_.data, DType::float32, {2, 4, 3, kSavedPerRow});
  EXPECT_THAT(call(), refuses("out must not overlap saved"));
  const std::vector outs{q_}, lses{arrays_.normal(DType::float32, {2, 4, 3})};
  EXPECT_THAT([&] { merge_attention(outs, lses, outputs_); }, refuses("merge_attention: saved must be empty"));
}

/// `out_` takes the gradient of q, so these too must write nothing.
class BackwardChecks : public Checks {
 protected:
  TensorView floats(const std::vector<int64_t>& shape) { return arrays_.normal(DType::float32, shape); }

  auto backward() {
    return [this] { attention_backward(q_, k_, v_, forward_, upstream_, gradients_, options_); };
  }

  auto merge_backward() {
    return [this] { merge_attention_backward(outs_, lses_, upstream_, grad_outs_, grad_lses_); };
  }

  AttentionOutputs forward_{.out = floats({2, 3, 4, 8}), .saved = floats({2, 4, 3, kSavedPerRow})};
  OutputGradients upstream_{floats({2, 3, 4, 8}), floats({2, 4, 3})};
  InputGradients gradients_{out_, floats({2, 5, 2, 8}), floats({2, 5, 2, 8})};
  std::vector<TensorView> outs_{q_, forward_.out}, lses_{floats({2, 4, 3}), floats({2, 4, 3})};
  std::vector<TensorView> grad_outs_{out_, floats({2, 3, 4, 8})}, grad_lses_{lse_, floats({2, 4, 3})};
};

TEST_F(BackwardChecks, EightBitsAreForInference) {
  options_.precision = Precision::eight_bit;
  EXPECT_THAT(backward(), refuses("precision must be full or half, since 8 bits are for inference"));
}

TEST_F(BackwardChecks, WhatTheForwardSaved) {
  forward_.saved = floats({2, 3, 4, kSavedPerRow});
  EXPECT_THAT(backward(), refuses("attention_backward: saved must be [batch, heads, seq_q, kSavedPerRow] = "
                                  "[2, 4, 3, 2], but is [2, 3, 4, 2]"));
  forward_.saved = arrays_.make(DType::float16, {2, 4, 3, kSavedPerRow});
  EXPECT_THAT(backward(), refuses("saved must be float32, but is float16"));
  forward_.out = k_;
  EXPECT_THAT(backward(), refuses("out must be [batch, seq_q, heads, dim_v] = [2, 3, 4, 8], but is [2, 5, 2, 8]"));
  forward_.saved.reset();
  EXPECT_THAT(backward(), refuses("forward.saved is empty"));
}

TEST_F(BackwardChecks, WhatAPackedForwardSaved) {
  const TensorView tokens = floats({6, 4, 8}), boundaries = arrays_.indices({0, 2, 6});
  const InputGradients gradients{floats({6, 4, 8}), floats({6, 4, 8}), floats({6, 4, 8})};
  const AttentionOutputs forward{.out = tokens, .saved = forward_.saved};
  EXPECT_THAT(
      [&] { attention_varlen_backward(tokens, tokens, tokens, boundaries, boundaries, forward, {tokens}, gradients); },
      refuses(
          "attention_varlen_backward: saved must be [heads, tokens, kSavedPerRow] = [4, 6, 2], but is [2, 4, 3, 2]"));
}

TEST_F(BackwardChecks, TheUpstreamGradients) {
  upstream_.lse = floats({2, 3, 4});
  const auto refusal = refuses("upstream.lse must be [batch, heads, seq_q] = [2, 4, 3], but is [2, 3, 4]");
  EXPECT_THAT(backward(), refusal);
  EXPECT_THAT(merge_backward(), refusal);
  upstream_.out.dtype = DType::bfloat16;
  EXPECT_THAT(backward(), refuses("upstream.out must have the dtype of q, float32, but is bfloat16"));
  EXPECT_THAT(merge_backward(), refuses("upstream.out must have the dtype of outs[0], float32, but is bfloat16"));
}

TEST_F(BackwardChecks, GradientsAreLikeTheirInputs) {
  gradients_.v.dtype = DType::float16;
  EXPECT_THAT(backward(), refuses("gradients.v must be float32, but is float16"));
  gradients_.k = floats({2, 5, 4, 8});
  EXPECT_THAT(backward(), refuses("gradients.k must have the shape of k, [2, 5, 2, 8], but is [2, 5, 4, 8]"));
  gradients_.q = {};
  EXPECT_THAT(backward(), refuses("gradients.q [] has elements, but its data is null"));
}

TEST_F(BackwardChecks, TheGradientsOfMaskAndSinks) {
  gradients_.sinks = floats({4});
  EXPECT_THAT(backward(), refuses("gradients.sinks is given, but the options have no sinks"));
  gradients_.mask = floats({2, 4, 3, 5});
  EXPECT_THAT(backward(), refuses("gradients.mask is given, but the options have no mask"));
  options_.mask = arrays_.make(DType::boolean, {3, 5});
  EXPECT_THAT(backward(), refuses("gradients.mask needs a floating mask, but mask is bool"));
  options_.mask = arrays_.make(DType::float16, {3, 5});
  EXPECT_THAT(backward(), refuses("gradients.mask must have the shape of mask, [3, 5], but is [2, 4, 3, 5]"));
  gradients_.mask = arrays_.make(DType::float16, {3, 5});
  EXPECT_THAT(backward(), refuses("gradients.mask must be float32, but is float16"));
}

TEST_F(BackwardChecks, GradientsThatOverlapEachOther) {
  gradients_.v = gradients_.k;
  EXPECT_THAT(backward(), refuses("gradients.k must not overlap gradients.v"));
  gradients_.k.strides[2] = 0;
  EXPECT_THAT(backward(), refuses("the elements of gradients.k must not share memory"));
  grad_lses_[1] = grad_lses_[0];
  EXPECT_THAT(merge_backward(), refuses("grad_lses[0] must not overlap grad_lses[1]"));
}

TEST_F(BackwardChecks, AGradientThatOverlapsWhatIsRead) {
  options_.mask = floats({3, 5});
  options_.sinks = floats({4});
  options_.seed = arrays_.indices({1});
  const std::pair<const char*, TensorView*> inputs[] = {{"q", &q_},
                                                        {"v", &v_},
                                                        {"out", &forward_.out},
                                                        {"saved", &*forward_.saved},
                                                        {"upstream.out", &upstream_.out},
                                                        {"upstream.lse", &*upstream_.lse},
                                                        {"mask", &*options_.mask},
                                                        {"sinks", &*options_.sinks},
                                                        {"seed", &std::get<TensorView>(options_.seed)}};
  for (const auto& [name, view] : inputs) {
    void* const own = std::exchange(view->data, out_.data);
    EXPECT_THAT(backward(), refuses(concat("gradients.q must not overlap an input, but shares memory with ", name)));
    view->data = own;
  }
  upstream_.out = out_;
  EXPECT_THAT(merge_backward(), refuses("grad_outs[0] must not overlap an input, but shares memory with upstream.out"));
  outs_[1] = out_;
  EXPECT_THAT(merge_backward(), refuses("shares memory with outs[1]"));
}

TEST_F(BackwardChecks, AKeyRangeOutOfRange) {
  options_.key_start = arrays_.indices({0, -1});
  EXPECT_THAT(backward(), refuses<std::out_of_range>("attention_backward: key_start must lie from 0 to 5"));
}

TEST_F(BackwardChecks, TheGradientsOfAMerge) {
  grad_outs_[1] = k_;
  EXPECT_THAT(merge_backward(), refuses("grad_outs[1] must be [batch, seq_q, heads, dim_v] = [2, 3, 4, 8], but is"));
  grad_lses_.pop_back();
  EXPECT_THAT(merge_backward(), refuses("merge_attention_backward: grad_outs and grad_lses must have the length of "
                                        "outs, 2, but have 2 and 1"));
}

TEST(View, IsRowMajorByDefault) {
  const TensorView view(nullptr, DType::float16, {2, 3, 5});
  EXPECT_THAT(std::span(view.strides.data(), view.rank), testing::ElementsAre(15, 5, 1));
}

TEST(View, RefusesAShapeThatItCannotHold) {
  const std::vector<int64_t> nine(9, 1), two(2, 1), three(3, 1);
  EXPECT_THAT([&] { return TensorView(nullptr, DType::float32, nine, {}); }, refuses("may have 8 axes, but has 9"));
  EXPECT_THAT([&] { return TensorView(nullptr, DType::float32, two, three); }, refuses("but strides has 3"));
}

TEST(Runtime, KeepsAThreadCountAndRefusesABadOne) {
  set_num_threads(3);
  EXPECT_THAT([] { set_num_threads(-1); }, refuses("set_num_threads: count must be from 0 to 4096, but is -1"));
  EXPECT_EQ(get_num_threads(), 3);
  set_num_threads(0);
}

TEST(Runtime, SynchronizeNeedsNoGpu) { EXPECT_NO_THROW(synchronize()); }

}  // namespace
}  // namespace foveal::test
