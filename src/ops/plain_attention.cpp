#include "ops/plain_attention.h"

#include <algorithm>
#include <array>
#include <memory>

#include "backends/cuda/kept_plan.h"
#include "ops/attention_call.h"
#include "ops/route.h"

namespace foveal {
namespace {

constexpr std::string_view kOperation = "attention";

/// All that the checks and the plans can tell of a tensor of up to four axes.
struct Form {
  /// Plans ask whether rows are aligned to 16 bytes at most. torch aligns a new tensor to at least this many.
  static constexpr uintptr_t kAlignment = 64;

  std::array<int64_t, 4> shape{}, strides{};
  Device device;
  DType dtype = DType::float32;
  uint8_t rank = 0, misalignment = 0;
  bool given = false;

  Form(const std::optional<TensorView>& view) {
    if (view) *this = *view;
  }
  Form(const TensorView& view)
      : device(view.device),
        dtype(view.dtype),
        rank(view.rank),
        misalignment(reinterpret_cast<uintptr_t>(view.data) % kAlignment),
        given(true) {
    std::copy_n(view.shape.begin(), shape.size(), shape.begin());
    std::copy_n(view.strides.begin(), strides.size(), strides.begin());
  }

  bool operator==(const Form&) const = default;
};

/// Calls with the same key differ only in their addresses.
struct Key {
  std::array<Form, 6> forms;
  bool causal;
  std::optional<double> scale;
  Precision precision;

  bool operator==(const Key&) const = default;
};

struct Checked {
  Key key;
  AttentionProblem problem;
  std::optional<cuda::KeptPlan> plan;
};

std::shared_ptr<const Checked> check(const PlainCall& call, const Key& key) {
  auto checked = std::make_shared<Checked>(Checked{.key = key});
  AttentionOptions options;
  options.mask = call.mask;
  options.causal = call.causal;
  options.align = Align::top_left;
  options.scale = call.scale;
  options.precision = call.precision;
  AttentionCall arguments(kOperation, call.q, checked->problem);
  arguments.take_tensors(call.q, call.k, call.v, /*packed=*/false);
  arguments.take_outputs(call.q, {.out = call.out, .saved = call.saved});
  arguments.take_options(options);
  if (call.q.device.type == DeviceType::cuda) checked->plan = cuda::KeptPlan::of(checked->problem);
  return checked;
}

/// The caller shares the result, since the context's allocator may run code that makes other calls.
std::shared_ptr<const Checked> recall_or_check(const PlainCall& call) {
  constexpr size_t kKept = 4;  // A layer may have self-attention and cross-attention, with a mask and without.
  thread_local std::array<std::shared_ptr<const Checked>, kKept> latest_first;
  const Key key = {{call.q, call.k, call.v, call.mask, call.out, call.saved}, call.causal, call.scale, call.precision};
  for (const auto& checked : latest_first) {
    if (checked && checked->key == key) return checked;
  }
  latest_first.back() = check(call, key);
  std::rotate(latest_first.begin(), latest_first.end() - 1, latest_first.end());
  return latest_first.front();
}

}  // namespace

void plain_attention(const PlainCall& call, const Context& context) {
  const std::shared_ptr<const Checked> checked = recall_or_check(call);
  AttentionProblem problem = checked->problem;
  problem.q.data = call.q.data;
  problem.k.data = call.k.data;
  problem.v.data = call.v.data;
  problem.out.data = call.out.data;
  if (call.mask) problem.mask.data = call.mask->data;
  if (call.saved) problem.saved.data = call.saved->data;

  const Route route(kOperation, problem.device, context);
  if (!(checked->plan && checked->plan->launch(problem, context))) route.attend(problem);
  route.finish();
}

}  // namespace foveal
