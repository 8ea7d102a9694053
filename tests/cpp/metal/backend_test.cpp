// The Metal back end on devices that Python cannot set up: those with other limits, and one that it must refuse.
#include <gmock/gmock.h>

#include <stdexcept>
#include <vector>

#include "backends/metal/backend.h"
#include "backends/metal/families/family.h"
#include "backends/metal/families/simdgroup/plan/backward.h"
#include "backends/metal/sources.h"
#include "base/log.h"
#include "metal_sim/device.h"
#include "ops/checks.h"
#include "support/fixtures.h"

namespace foveal::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class MetalBackend : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto reason = metal_sim::why_unavailable()) GTEST_SKIP() << *reason;
  }

  void make_problem(DType dtype, int64_t seq_q, int64_t dim) {
    inputs_ = {arrays_.normal(dtype, {1, seq_q, 1, dim}), arrays_.normal(dtype, {1, 40, 1, dim}),
               arrays_.normal(dtype, {1, 40, 1, dim})};
    outputs_ = {arrays_.make(dtype, {1, seq_q, 1, dim}), arrays_.make(DType::float32, {1, 1, seq_q}),
                arrays_.make(DType::float32, {1, 1, seq_q, kSavedPerRow})};
    problem_ = {.dtype = dtype,
                .batch = 1,
                .seq_q = seq_q,
                .seq_k = 40,
                .heads = 1,
                .kv_heads = 1,
                .dim = dim,
                .dim_v = dim,
                .q = as_rows(inputs_.q),
                .k = as_rows(inputs_.k),
                .v = as_rows(inputs_.v),
                .out = as_rows(outputs_.out),
                .lse = as_lse(*outputs_.lse),
                .saved = as_mask(*outputs_.saved),
                .scale = 0.0625F};
  }

  Arrays arrays_;
  Inputs inputs_;
  AttentionOutputs outputs_;
  AttentionProblem problem_;
};

TEST_F(MetalBackend, KeepsWithinTheCompiledKernelsThreads) {
  static metal_sim::Device device({.check = metal_sim::Check::strict, .kernel_threads = 192});
  make_problem(DType::bfloat16, 40, 256);
  metal::attention(problem_, device);
  EXPECT_THAT(last_kernel(), HasSubstr("bfloat16 16x"));
  AttentionOptions options;
  options.scale = problem_.scale;
  EXPECT_EQ(attention_fault(inputs_, outputs_, options), "");

  const auto like = [&](const TensorView& x) { return arrays_.normal(x.dtype, {1, 40, 1, 256}); };
  const Backward backward = {outputs_, {like(inputs_.q)}, {like(inputs_.q), like(inputs_.k), like(inputs_.v)}};
  const InputGradients& to = backward.gradients;
  metal::attention_backward({problem_, as_rows(backward.upstream.out), {}, as_rows(to.q), as_rows(to.k), as_rows(to.v)},
                            device);
  EXPECT_THAT(last_kernel(), HasSubstr("16x8, 3 head slices backward"));
  EXPECT_EQ(attention_backward_fault(inputs_, backward, options), "");
}

TEST_F(MetalBackend, ThePlanKnowsTheKernelsMemory) {
  for (const int64_t dim : {64, 576}) {
    make_problem(DType::float16, 40, dim);
    const metal::simdgroup::ForwardPlan plan = metal::simdgroup::plan_forward(problem_, metal_sim::device().limits());
    const auto library = metal_sim::device().compile(
        metal::source_of("backends/metal/families/simdgroup/kernels/forward.metal"), plan.defines);
    const size_t taken = static_cast<const metal_sim::Kernel&>(library->kernel("attention")).static_group_memory();
    EXPECT_NEAR(taken, plan.group_memory, 8);
  }
}

TEST_F(MetalBackend, TheBackwardsPlanKnowsItsKernelsMemory) {
  make_problem(DType::float32, 40, 576);
  const BackwardProblem problem = {problem_, problem_.out, {}, problem_.q, problem_.k, problem_.v};
  const metal::simdgroup::BackwardPlan plan = metal::simdgroup::plan_backward(problem, metal_sim::device().limits());
  const auto library = metal_sim::device().compile(
      metal::source_of("backends/metal/families/simdgroup/kernels/backward.metal"), plan.defines);
  const size_t taken = static_cast<const metal_sim::Kernel&>(library->kernel("key_gradients")).static_group_memory();
  EXPECT_EQ(taken, plan.group_memory);
}

TEST_F(MetalBackend, PassesOverAFamilyThatCannotRunAndLogsWhy) {
  const ScopedSetting log("FOVEAL_LOG", "1");
  const metal::Family inference = {.name = "inference",
                                   .why_not = [](const AttentionProblem&, metal::Pass pass, const runtime::Device&) {
                                     return pass == metal::Pass::backward ? "it has no backward" : nullptr;
                                   }};
  const std::vector list = {&inference, metal::families().back()};
  EXPECT_EQ(metal::choose_family(problem_, metal::Pass::forward, metal_sim::device(), list).name, "inference");
  EXPECT_EQ(metal::choose_family(problem_, metal::Pass::backward, metal_sim::device(), list).name, "simdgroup");
  testing::internal::CaptureStderr();
  metal::log_passed_over(problem_, metal::Pass::forward, metal_sim::device(), list);
  metal::log_passed_over(problem_, metal::Pass::backward, metal_sim::device(), list);
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "foveal: passed over metal inference: it has no backward\n");
}

/// Gives the kernels another idea of the lane layout, which is as if the hardware had another.
class Mislaid final : public runtime::Device {
 public:
  std::string description() const override { return "a strange GPU"; }
  const runtime::Limits& limits() const override { return metal_sim::device().limits(); }
  std::shared_ptr<runtime::Buffer> buffer(size_t bytes) override { return metal_sim::device().buffer(bytes); }
  void synchronize() override {}

 private:
  std::string toolchain() override { return ""; }
  std::string build(const runtime::Source& source, const runtime::Defines& /*defines*/) override {
    std::string text(source.main().text);
    const std::string_view place = "8 * matrix_row(lane) + 2 * matrix_pair(lane)";
    return text.replace(text.find(place), place.size(), "2 * lane");
  }
  std::shared_ptr<runtime::Library> load(const std::string& text) override {
    return metal_sim::device().compile({{"backends/metal/common/kernels/mislaid.metal", text}, metal::embedded_files()},
                                       {});
  }
};

TEST_F(MetalBackend, RefusesAnotherLaneLayoutBeforeItsFirstCall) {
  metal::check_lane_layout(metal_sim::device());
  Mislaid device;
  make_problem(DType::float16, 1, 64);
  EXPECT_THAT([&] { metal::attention(problem_, device); },
              ThrowsMessage<std::runtime_error>(HasSubstr("cannot run on a strange GPU: simdgroup_matrix does not")));
}

TEST_F(MetalBackend, TakesNegativeStrides) {
  const ScopedSetting backend("FOVEAL_BACKEND", "metal-sim"), check("FOVEAL_METAL_SIM_CHECK", "strict");
  for (unsigned seed = 0; seed < 4; ++seed) {
    Arrays arrays(Layout::scattered, seed);
    const auto array = [&](const std::vector<int64_t>& shape) { return arrays.normal(DType::float32, shape); };
    const Inputs inputs = {array({2, 19, 4, 10}), array({2, 45, 2, 10}), array({2, 45, 2, 7})};
    const AttentionOutputs outputs = {array({2, 19, 4, 7}), array({2, 4, 19}), array({2, 4, 19, kSavedPerRow})};
    AttentionOptions options;
    options.mask = array({2, 4, 19, 45});
    options.sinks = array({4});
    options.alibi_slopes = arrays.normal(DType::bfloat16, {2, 4}, 0.02);
    options.key_end = arrays.indices({45, 30}, DType::int64);
    attention(inputs.q, inputs.k, inputs.v, outputs, options);
    EXPECT_EQ(attention_fault(inputs, outputs, options), "");

    const Backward backward = {
        outputs,
        {array({2, 19, 4, 7}), array({2, 4, 19})},
        {array({2, 19, 4, 10}), array({2, 45, 2, 10}), array({2, 45, 2, 7}), array({2, 4, 19, 45}), array({4})}};
    attention_backward(inputs.q, inputs.k, inputs.v, outputs, backward.upstream, backward.gradients, options);
    EXPECT_EQ(attention_backward_fault(inputs, backward, options), "");

    const std::vector outs = {outputs.out, array({2, 19, 4, 7})}, lses = {*outputs.lse, array({2, 4, 19})};
    const AttentionOutputs merged = {array({2, 19, 4, 7}), array({2, 4, 19})};
    merge_attention(outs, lses, merged);
    EXPECT_EQ(merge_fault(outs, lses, merged), "");

    const std::vector grad_outs = {array({2, 19, 4, 7}), array({2, 19, 4, 7})};
    const std::vector grad_lses = {array({2, 4, 19}), array({2, 4, 19})};
    merge_attention_backward(outs, lses, backward.upstream, grad_outs, grad_lses);
    EXPECT_EQ(merge_backward_fault(outs, lses, backward.upstream, grad_outs, grad_lses), "");
    EXPECT_TRUE(arrays.gaps_untouched());
  }
}

TEST_F(MetalBackend, TheNextOperationRunsAndThrowsABadIndex) {
  const ScopedSetting backend("FOVEAL_BACKEND", "metal-sim");
  Arrays arrays(Layout::scattered, 0);
  const auto array = [&] { return arrays.normal(DType::float32, {1, 3, 1, 8}); };
  const Inputs inputs = {array(), array(), array()};
  const AttentionOutputs spoilt = {array()}, outputs = {array()};
  AttentionOptions options;
  options.key_end = arrays.indices({4}, DType::int64);
  attention(inputs.q, inputs.k, inputs.v, spoilt, options);
  EXPECT_THAT([&] { attention(inputs.q, inputs.k, inputs.v, outputs); },
              ThrowsMessage<std::out_of_range>(HasSubstr("key_end[0] was 4")));
  EXPECT_EQ(attention_fault(inputs, outputs, {}), "");
  attention(inputs.q, inputs.k, inputs.v, outputs);
}

}  // namespace
}  // namespace foveal::test
