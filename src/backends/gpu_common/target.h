// The memory-bound operations (cache writes, block copies, rotary embeddings, QK-norm and reading a BlockMask) are
// written once for CUDA and Metal. Target is what their launches need from a back end, as its dialect.h is what their
// kernels need.
#pragma once

#include <span>
#include <string_view>

#include "backends/gpu_common/kernels/token_params.h"
#include "problem/block_states.h"
#include "problem/token_problem.h"
#include "runtime/device.h"

namespace foveal::gpu {

enum class Program : uint8_t { tokens, norm_backward, blocks, block_states, integer_tokens };

/// A GPU, for the length of one call.
class Target {
 public:
  virtual ~Target() = default;

  /// "cuda" or "metal", with which a logged plan begins.
  virtual std::string_view name() const = 0;
  virtual std::shared_ptr<runtime::Library> compile(Program program, const runtime::Defines& defines) = 0;
  virtual void* stream() const = 0;

  /// The device's fault log.
  virtual runtime::Argument fault() const = 0;
  /// The problem's fault tag, as kernels take it.
  virtual uint32_t fault_tag(uint32_t tag) const { return tag; }
  /// For a buffer that a kernel declares but will not touch.
  virtual runtime::Argument nothing() const = 0;
  virtual runtime::Argument scratch(size_t bytes) = 0;
  /// Whether a kernel can take pointers within a value, and not only as arguments of their own.
  virtual bool has_pointers() const = 0;

  /// Binds a view from its lowest address to its highest. `origin` becomes the bytes from there to its `data`.
  runtime::Argument bind(const TensorView& view, int64_t& origin, bool written) const;
  /// Also describes the view, whose last axis is its columns and the one before that its heads.
  runtime::Argument bind(const std::optional<TensorView>& view, abi::View& layout, bool written = false) const;

  void launch(const runtime::Kernel& kernel, int64_t groups, std::span<const runtime::Argument> arguments) const {
    kernel.launch({.groups = {static_cast<uint64_t>(groups)}, .group_size = {abi::kGroupThreads}, .stream = stream()},
                  arguments);
  }
};

void rewrite_tokens(const TokenProblem& problem, Target& target);
void norm_backward(const NormBackwardProblem& problem, Target& target);

/// The caches are all on the device.
void copy_blocks(const BlocksProblem& problem, Target& target);
/// For one copy, in which a cache whose `data` is null stands for `buffer`.
void stage_blocks(const BlocksProblem& problem, const runtime::Argument& buffer, Target& target);

void block_states(const BlockStatesProblem& problem, Target& target);

}  // namespace foveal::gpu
