// Cache writes, block copies and rotary operations: Metal's Target for the kernels of gpu_common.
#include <cstring>
#include <vector>

#include "backends/gpu_common/target.h"
#include "backends/metal/backend.h"
#include "backends/metal/common/device_state.h"
#include "backends/metal/sources.h"
#include "base/log.h"
#include "base/numbers.h"
#include "problem/block_layout.h"
#include "problem/overlap.h"

namespace foveal::metal {
namespace {

using runtime::Argument;

class Target final : public gpu::Target {
 public:
  Target(runtime::Device& device, Device place) : state_(DeviceState::of(device, place)) {}

  std::string_view name() const override { return "metal"; }
  std::shared_ptr<runtime::Library> compile(gpu::Program program, const runtime::Defines& defines) override {
    constexpr std::array kPrograms = {"tokens.h", "norm_backward.h", "blocks.h", "block_states.h", "integer_tokens.h"};
    return state_->device().compile(source_of(kPrograms.at(static_cast<size_t>(program))), defines);
  }
  void* stream() const override { return nullptr; }
  Argument fault() const override { return Argument::of(state_->fault()); }
  Argument nothing() const override { return Argument::of(state_->placeholder()); }
  Argument scratch(size_t bytes) override { return Argument::of(state_->device().buffer(bytes)); }
  bool has_pointers() const override { return false; }

 private:
  std::shared_ptr<DeviceState> state_;
};

void copy_on_host(const BlocksProblem& problem) {
  for_each_transfer(problem, [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); });
}

/// torch lets a kernel see no host memory, so all the blocks cross in one buffer, where pair i has block i.
void transfer(const BlocksProblem& problem, Target& target) {
  const BlockCopy& copy = problem.copies.front();
  const int64_t pairs = problem.pairs();
  auto shape = copy.from.shape;
  shape[0] = pairs;
  const TensorView on_device(nullptr, copy.from.dtype, std::span(shape).first(copy.from.rank), {}, problem.device);
  std::vector<char> bytes(count_of(on_device) * size_of(on_device.dtype));
  TensorView on_host = on_device;
  on_host.data = bytes.data();
  on_host.device = {};

  std::vector<int64_t> into, out_of;
  for (int64_t i = 0; i < pairs; ++i) {
    const auto [source, destination] = pair_at(problem.mapping, i);
    into.insert(into.end(), {source, i});
    out_of.insert(out_of.end(), {i, destination});
  }
  const TensorView packing(into.data(), DType::int64, {pairs, 2}), unpacking(out_of.data(), DType::int64, {pairs, 2});
  const Argument buffer = target.scratch(bytes.size());
  if (copy.from.device == problem.device) {
    gpu::stage_blocks({problem.device, {{copy.from, on_device}}, packing}, buffer, target);
    buffer.buffer->read(bytes.data(), bytes.size());
    copy_on_host({{}, {{on_host, copy.to}}, unpacking});
  } else {
    copy_on_host({{}, {{copy.from, on_host}}, packing});
    buffer.buffer->write(bytes.data(), bytes.size());
    gpu::stage_blocks({problem.device, {{on_device, copy.to}}, unpacking}, buffer, target);
  }
  note_kernel("metal transfers");
}

}  // namespace

void rewrite_tokens(const TokenProblem& problem, runtime::Device& device) {
  Target target(device, problem.leader().device);
  gpu::rewrite_tokens(problem, target);
}

void norm_backward(const NormBackwardProblem& problem, runtime::Device& device) {
  Target target(device, problem.leader().device);
  gpu::norm_backward(problem, target);
}

void block_states(const BlockStatesProblem& problem, runtime::Device& device) {
  Target target(device, problem.states.device);
  gpu::block_states(problem, target);
}

void copy_blocks(const BlocksProblem& problem, runtime::Device& device) {
  Target target(device, problem.device);
  const BlockCopy& first = problem.copies.front();
  if (first.from.device == first.to.device) {
    gpu::copy_blocks(problem, target);
  } else {
    transfer(problem, target);
  }
}

}  // namespace foveal::metal
