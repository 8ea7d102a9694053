#include "backends/metal/common/functions.h"

#include <algorithm>

#include "backends/gpu_common/function_arguments.h"
#include "base/numbers.h"

namespace foveal::metal {
namespace {

static_assert(variant::kMaxTensorRank == 4);

void define(runtime::Defines& defines, std::string_view name, const variant::Function& function) {
  if (function) defines.add(name, function.source);
}

/// `offset` gets the bytes from the start of the buffer to the view's `data`.
runtime::Argument bind_view(const Binder& bind, const TensorView& view, int64_t& offset) {
  const auto size = [&](int axis) { return axis < view.rank ? view.shape[axis] : 1; };
  const auto stride = [&](int axis) { return axis < view.rank ? view.strides[axis] : 0; };
  if (std::min({size(0), size(1), size(2), size(3)}) == 0) return bind.nothing();
  abi::Array layout{};
  runtime::Argument argument = bind.input(layout, {view.data, view.dtype, stride(0), stride(1), stride(2), stride(3)},
                                          {size(0), size(1), size(2), size(3)});
  offset = layout.origin * size_of(view.dtype);
  return argument;
}

}  // namespace

void add_score_defines(runtime::Defines& defines, const variant::Variant* variant) {
  if (variant == nullptr) return;
  defines.add("FUNCTIONS", 1);
  define(defines, "SCORE_FUNCTION", variant->score);
  define(defines, "SCORE_GRADIENTS", variant->score_gradients);
  define(defines, "MASK_FUNCTION", variant->mask);
  if (!variant->differentiated.empty())
    defines.add("DIFFERENTIATED_READS", static_cast<int>(variant->differentiated.size()));
}

void add_fault_define(runtime::Defines& defines, const variant::Variant* variant) {
  if (variant != nullptr) define(defines, "FAULT_FUNCTION", variant->fault);
}

runtime::Defines block_defines(const variant::Variant& variant) {
  runtime::Defines defines;
  if (variant.bounds) defines.add("FUNCTIONS", 1);
  define(defines, "MASK_FUNCTION", variant.mask);
  add_fault_define(defines, &variant);
  define(defines, "BOUNDS_FUNCTION", variant.bounds);
  return defines;
}

int64_t cost_of(const variant::Function& function) {
  using variant::Op;
  // A load, a division or an elementary function takes dozens of instructions. A search is over up to 1,024 elements.
  constexpr int64_t kPlain = 2, kSlow = 32, kSearch = 1024 * kSlow;
  int64_t cost = 0;
  for (const variant::Node& node : function.nodes) {
    if (node.op == Op::least || node.op == Op::greatest) {
      cost += kSearch;
    } else if (node.inputs != 0) {
      cost += node.op == Op::load || node.op >= Op::floor_divide ? kSlow : kPlain;
    }
  }
  return cost;
}

BoundFunctions::BoundFunctions(const Binder& bind, const variant::Variant& variant)
    : values_(gpu::function_arguments(variant)), inputs_(1 + gpu::abi::kFunctionTensors, bind.nothing()) {
  inputs_[0] = runtime::Argument::of(values_);
  for (size_t i = 0; i < variant.tensors.size(); ++i)
    inputs_[1 + i] = bind_view(bind, variant.tensors[i].view, values_.tensors[i]);
  if (variant.differentiated.empty()) return;
  gradients_.assign(gpu::abi::kFunctionTensors, bind.nothing());
  for (size_t i = 0; i < variant.differentiated.size(); ++i) {
    const auto& gradient = variant.tensors[variant.differentiated[i]].gradient;
    if (gradient) gradients_[i] = bind_view(bind, *gradient, values_.gradients[i]);
    gradients_[i].written = true;
  }
}

}  // namespace foveal::metal
