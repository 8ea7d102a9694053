// CUDA's side of the operations in src/backends/gpu_common.
#include "backends/cuda/backend.h"
#include "backends/cuda/driver/call.h"
#include "backends/gpu_common/target.h"
#include "base/log.h"
#include "problem/block_layout.h"

namespace foveal::cuda {
namespace {

using runtime::Argument;

class Target final : public gpu::Target {
 public:
  Target(foveal::Device device, const Context& context) : call_(device.index, context), stream_(context.stream) {}

  std::string_view name() const override { return "cuda"; }
  std::shared_ptr<runtime::Library> compile(gpu::Program program, const runtime::Defines& defines) override {
    static const std::array sources = {embedded_source("tokens.h"), embedded_source("norm_backward.h"),
                                       embedded_source("blocks.h"), embedded_source("block_states.h"),
                                       embedded_source("integer_tokens.h")};
    return call_.compile(sources.at(static_cast<size_t>(program)), defines);
  }
  void* stream() const override { return stream_; }
  Argument fault() const override { return {Argument::Kind::device, call_.fault_log()}; }
  uint32_t fault_tag(uint32_t tag) const override { return call_.fault_tag(tag); }
  Argument nothing() const override { return {Argument::Kind::device}; }
  Argument scratch(size_t bytes) override { return {Argument::Kind::device, call_.scratch<char>(bytes), bytes}; }
  bool has_pointers() const override { return true; }

 private:
  Call call_;
  void* stream_;
};

}  // namespace

void rewrite_tokens(const TokenProblem& problem, const Context& context) {
  Target target(problem.leader().device, context);
  gpu::rewrite_tokens(problem, target);
}

void norm_backward(const NormBackwardProblem& problem, const Context& context) {
  Target target(problem.leader().device, context);
  gpu::norm_backward(problem, target);
}

void block_states(const BlockStatesProblem& problem, const Context& context) {
  Target target(problem.states.device, context);
  gpu::block_states(problem, target);
}

void copy_blocks(const BlocksProblem& problem, const Context& context) {
  Target target(problem.device, context);
  const BlockCopy& first = problem.copies.front();
  if (first.from.device == first.to.device) return gpu::copy_blocks(problem, target);
  note_kernel("cuda transfers");
  const Driver& api = driver();
  const auto copy = first.to.device == problem.device ? api.copy_to_device_async : api.copy_to_host_async;
  for_each_transfer(problem, [&](void* to, const void* from, size_t bytes) {
    api.check(copy(to, from, bytes, context.stream), "copying blocks between the device and the host");
  });
}

}  // namespace foveal::cuda
