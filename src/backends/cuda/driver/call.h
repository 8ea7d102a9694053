// One operation's work on a GPU: its stream, its scratch memory and its launches.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backends/cuda/driver/gpu.h"
#include "backends/cuda/driver/rehearsal.h"
#include "backends/cuda/driver/sources.h"
#include "foveal/runtime.h"

namespace foveal::cuda {

class Call {
 public:
  Call(int device, const Context& context);
  /// On the same GPU, to which it does nothing.
  Call(const Call& real, Rehearsal& rehearsal);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  bool is_rehearsal() const { return rehearsal_ != nullptr; }
  bool meets_for_first_time(size_t digest) const { return gpu_.meets_for_first_time(digest); }
  const runtime::Limits& limits() const { return gpu_.device().limits(); }
  void* fault_log() const { return gpu_.fault_log(); }
  /// The problem's fault tag, as kernels take it.
  uint32_t fault_tag(uint32_t tag) const;

  /// Device memory for this call's kernels.
  template <class T>
  T* scratch(size_t count) {
    return static_cast<T*>(scratch_bytes(count * sizeof(T)));
  }

  /// A word that is zero when the next kernel starts. That kernel must leave it zero.
  uint32_t* counter();

  std::shared_ptr<runtime::Library> compile(const runtime::Source& source, const runtime::Defines& defines) const {
    return is_rehearsal() ? rehearsal_->note(source, defines) : gpu_.device().compile(source, defines);
  }

  template <class... Values>
  void launch(const runtime::Kernel& kernel, runtime::Launch launch, const Values&... values) const {
    launch.stream = stream_;
    if (branch_is_behind_) catch_up_branch();
    if (!is_rehearsal()) kernel.launch(launch, std::array{runtime::Argument::of(values)...});
  }

  /// The launches up to `leave_branch` go to the call's second stream, and run beside those that follow.
  /// The call's stream waits for both from `join` on, or from the call's end.
  void enter_branch();
  void leave_branch();
  void join();

 private:
  void* scratch_bytes(size_t bytes);
  bool is_captured() const;
  void catch_up_branch() const;
  Status queue_join();

  Gpu& gpu_;
  const Driver& driver_ = driver();
  const Context& context_;
  ContextScope scope_;
  Handle stream_ = context_.stream;
  const SideStream* branch_ = nullptr;
  /// Scratch memory is ready only in the order of the call's own stream, so a branch must wait for that again.
  mutable bool branch_is_behind_ = false;
  mutable bool forked_ = false;
  Rehearsal* rehearsal_ = nullptr;
  std::vector<void*> pooled_;
  mutable std::optional<bool> captured_;
};

}  // namespace foveal::cuda
