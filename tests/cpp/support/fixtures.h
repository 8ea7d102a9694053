// Fixtures for tests that run on every instruction set in every dtype.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "array.h"
#include "backends/cpu/backend.h"
#include "base/text.h"
#include "foveal/foveal.h"
#include "reference.h"

namespace foveal::test {

/// Sets an environment variable for as long as it lives.
class ScopedSetting {
 public:
  ScopedSetting(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedSetting(const ScopedSetting&) = delete;
  ScopedSetting& operator=(const ScopedSetting&) = delete;
  ~ScopedSetting() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

/// The defaults cross a tile of keys and end inside a vector in every direction.
struct Sizes {
  int64_t batch = 2, seq_q = 27, seq_k = 150, heads = 2, kv_heads = 1, dim = 20, dim_v = 19;
};

class KernelTest : public testing::TestWithParam<std::tuple<std::string, DType>> {
 public:
  static auto every_kernel() {
    // avx2_no_vnni has avx2's kernels, and the other two avx512's except in bfloat16. Integers have suites of their
    // own.
    std::vector<ParamType> kernels;
    for (const std::string& isa : cpu::supported_isas()) {
      if (isa == "avx2_no_vnni") continue;
      kernels.emplace_back(isa, DType::bfloat16);
      if (isa == "avx512_bf16" || isa == "amx") continue;
      kernels.emplace_back(isa, DType::float32);
      kernels.emplace_back(isa, DType::float16);
    }
    return testing::ValuesIn(kernels);
  }
  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    return concat(std::get<0>(info.param), "_", std::get<1>(info.param));
  }

 protected:
  static const std::string& isa() { return std::get<0>(GetParam()); }
  static DType dtype() { return std::get<1>(GetParam()); }

  Inputs make_inputs(const Sizes& s = {}) {
    return {arrays_.normal(dtype(), {s.batch, s.seq_q, s.heads, s.dim}),
            arrays_.normal(dtype(), {s.batch, s.seq_k, s.kv_heads, s.dim}),
            arrays_.normal(dtype(), {s.batch, s.seq_k, s.kv_heads, s.dim_v})};
  }

  AttentionOutputs make_outputs(const Inputs& inputs) {
    const auto& q = inputs.q.shape;
    return {arrays_.make(dtype(), {q[0], q[1], q[2], inputs.v.shape[3]}),
            arrays_.make(DType::float32, {q[0], q[2], q[1]})};
  }

  /// Runs attention, and describes what is wrong with its results.
  std::string fault(const Inputs& inputs, const AttentionOptions& options = {}) {
    const AttentionOutputs outputs = make_outputs(inputs);
    attention(inputs.q, inputs.k, inputs.v, outputs, options);
    return attention_fault(inputs, outputs, options);
  }

  /// Runs a forward call that saves, and makes the rest of the backward's tensors. The lse gets no gradient.
  template <class Forward>
  Backward prepare_backward(const Inputs& inputs, const CommonOptions& options, const Forward& forward) {
    const auto& [q, k, v] = inputs;
    std::vector<int64_t> rows = shape_of(q), saved = rows;
    rows.back() = shape_of(v).back();
    saved.back() = kSavedPerRow;
    std::swap(saved[q.rank - 2], saved[q.rank - 3]);
    const std::vector<int64_t> lse(saved.begin(), saved.end() - 1);
    const auto like = [&](const TensorView& input) { return arrays_.make(dtype(), shape_of(input)); };
    Backward backward{
        {arrays_.make(dtype(), rows), arrays_.make(DType::float32, lse), arrays_.make(DType::float32, saved)},
        {arrays_.normal(dtype(), rows)},
        {like(q), like(k), like(v)}};
    if (options.sinks) backward.gradients.sinks = arrays_.make(DType::float32, shape_of(*options.sinks));
    forward(backward.forward);
    return backward;
  }

  void add_lse_gradient(Backward& backward) {
    backward.upstream.lse = arrays_.normal(DType::float32, shape_of(*backward.forward.lse));
  }

  /// Runs attention and its backward pass, and describes what is wrong with the results of either.
  std::string backward_fault(const Inputs& inputs, const AttentionOptions& options = {}, bool from_lse = true,
                             const std::vector<TensorView>& captured = {}) {
    Backward backward = prepare_backward(inputs, options, [&](const AttentionOutputs& outputs) {
      attention(inputs.q, inputs.k, inputs.v, outputs, options);
    });
    if (from_lse) add_lse_gradient(backward);
    if (options.mask && options.mask->dtype != DType::boolean) {
      backward.gradients.mask = arrays_.make(DType::float32, shape_of(*options.mask));
    }
    for (const TensorView& tensor : captured) {
      backward.gradients.captured.push_back({tensor, arrays_.make(DType::float32, shape_of(tensor))});
    }
    attention_backward(inputs.q, inputs.k, inputs.v, backward.forward, backward.upstream, backward.gradients, options);
    const std::string fault = attention_fault(inputs, backward.forward, options);
    return fault.empty() ? attention_backward_fault(inputs, backward, options) : fault;
  }

  Arrays arrays_;

 private:
  ScopedSetting isa_setting_{"FOVEAL_CPU_ISA", isa()};
};

}  // namespace foveal::test

#define FOVEAL_ON_EVERY_KERNEL(suite) INSTANTIATE_TEST_SUITE_P(, suite, suite::every_kernel(), suite::name)
