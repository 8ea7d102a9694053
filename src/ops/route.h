// The choice of back end for a call, and the errors that earlier calls have left for it.
#pragma once

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/gpu_common/fault_log.h"
#include "backends/metal/backend.h"
#include "base/log.h"
#include "ops/checks.h"
#include "problem/overlap.h"

namespace foveal {

/// The device that runs calls on tensors at `place`, or null if Metal does not. For the host, FOVEAL_BACKEND says.
runtime::Device* metal_device_for(Device place);

class Route {
 public:
  Route(std::string_view operation, Device device, const Context& context)
      : operation_(operation),
        metal_(metal_device_for(device)),
        on_cpu_(device.type == DeviceType::cpu && metal_ == nullptr),
        checks_only_(device.type == DeviceType::meta),
        context_(context) {}

  bool on_cpu() const { return on_cpu_; }

  /// For a problem with indices or scales in tensors, which a GPU's kernels check. It names the call in their reports.
  uint32_t fault_tag() const { return on_cpu_ || checks_only_ ? 0 : gpu::new_fault_tag(operation_); }

  /// Ends the call, by throwing the faults that kernels had logged before it began. It comes after the call's own work,
  /// so that an earlier call's mistake costs no write.
  void finish() const {
    if (follows_fault_) gpu::throw_polled_faults(operation_);
  }

  /// Calls one of an operation's three forms.
  template <class Problem>
  void run(const Problem& problem, void (&on_cpu)(const Problem&), void (&on_cuda)(const Problem&, const Context&),
           void (&on_metal)(const Problem&, runtime::Device&)) const {
    if (checks_only_) return;
    if (on_cpu_) {
      try {
        on_cpu(problem);
      } catch (const std::out_of_range& fault) {  // Of a score or mask function
        throw std::out_of_range(concat(operation_, ": ", fault.what()));
      }
    } else if (metal_ != nullptr) {
      on_metal(problem, *metal_);
    } else {
      on_cuda(problem, context_);
    }
  }

  void attend(const AttentionProblem& problem) const {
    if (problem.precision == Precision::eight_bit && metal_ != nullptr && !checks_only_) {
      log("passed over 8 bits: Metal has no matrix unit for them");
    }
    run(problem, cpu::attention, cuda::attention, metal::attention);
  }

  /// Writes zeros to a floating view of up to four axes.
  void clear(const TensorView& view) const {
    if (is_empty(view)) return;
    const auto size = [&](int axis) { return axis < view.rank ? view.shape[view.rank - 1 - axis] : 1; };
    run(ClearProblem{view.device, as_rows(view), size(3), size(2), size(1), size(0)}, cpu::clear, cuda::clear,
        metal::clear);
  }

 private:
  std::string_view operation_;
  runtime::Device* metal_;
  bool on_cpu_, checks_only_;
  const Context& context_;
  bool follows_fault_ = !checks_only_ && gpu::poll_faults();
};

}  // namespace foveal
