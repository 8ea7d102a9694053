// Score and mask functions on the host: the macros and the arguments of kernels/functions.h.
#pragma once

#include <vector>

#include "backends/gpu_common/kernels/variant_params.h"
#include "backends/metal/common/binding.h"

namespace foveal::metal {

/// Adds the macros for the functions that change scores and their gradients, if `variant` is not null.
void add_score_defines(runtime::Defines& defines, const variant::Variant* variant);
/// Adds the macro for the function that finds faults, if `variant` is not null and has one.
void add_fault_define(runtime::Defines& defines, const variant::Variant* variant);
/// The macros for a kernel that classifies blocks and reports faults.
runtime::Defines block_defines(const variant::Variant& variant);

/// A bound on the time of one evaluation, in multiply-adds.
int64_t cost_of(const variant::Function& function);

/// What the functions have captured, as kernel arguments. Those refer to this object.
class BoundFunctions {
 public:
  BoundFunctions(const Binder& bind, const variant::Variant& variant);
  BoundFunctions(const BoundFunctions&) = delete;
  BoundFunctions& operator=(const BoundFunctions&) = delete;

  /// For FV_FUNCTION_PARAMS.
  const std::vector<runtime::Argument>& inputs() const { return inputs_; }
  /// The gradient of each differentiated read's tensor, made up to eight. Empty if there is no such read.
  const std::vector<runtime::Argument>& gradients() const { return gradients_; }

 private:
  gpu::abi::FunctionArguments values_;  ///< Its `gradients` go by read, and not by tensor.
  std::vector<runtime::Argument> inputs_, gradients_;
};

}  // namespace foveal::metal
