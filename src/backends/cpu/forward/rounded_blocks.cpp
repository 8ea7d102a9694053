// Placing the shared key blocks, and rounding each once.
#include "backends/cpu/forward/rounded_blocks.h"

#include <algorithm>
#include <thread>

#include "backends/cpu/forward/mainloop.h"

namespace foveal::cpu {
namespace {

/// A block is prefetched in pieces of this many floats.
constexpr int kPieceFloats = 64;

/// The floats of a block in kernels/prefill_8bit/quantize.h, with any instruction set's padding.
struct BlockFloats {
  int64_t keys, all;

  BlockFloats(const AttentionProblem& problem, const ForwardSequence& sequence) {
    constexpr int64_t kDepth = 64, kBytesPerWord = 4;
    const int64_t tokens = round_up(sequence.block_keys, kDepth);
    keys = (tokens + kMaxLanes) * (1 + round_up(problem.dim, kDepth) / kBytesPerWord);
    all = round_up(keys + tokens + kMaxLanes + tokens * padded_columns(problem.dim_v) / kBytesPerWord, kPieceFloats);
  }
};

int64_t count_blocks(const ForwardSequence& sequence) {
  return ceil_div(sequence.end_key - sequence.first_key, sequence.block_keys);
}

}  // namespace

int64_t RoundedBlocks::bytes_for(const AttentionProblem& problem, const ForwardSequence& sequence) {
  const int64_t floats = count_blocks(sequence) * BlockFloats(problem, sequence).all;
  return problem.kv_heads * (floats * int64_t{sizeof(float)} + int64_t{sizeof(Head)});
}

RoundedBlocks::RoundedBlocks(const ForwardPlan& plan) : plan_(plan) {
  const auto shares = [](const ForwardSequence& each) { return each.shares_blocks && each.query_tiles > 1; };
  if (std::ranges::none_of(plan.sequences, shares)) return;
  Firsts next{};
  for (const ForwardSequence& sequence : plan.sequences) {
    firsts_.push_back(shares(sequence) ? next : Firsts{.block = -1});
    if (!shares(sequence)) continue;
    const int64_t blocks = plan.problem.kv_heads * count_blocks(sequence);
    const int64_t floats = BlockFloats(plan.problem, sequence).all;
    next = {next.head + plan.problem.kv_heads, next.block + blocks, next.floats + blocks * floats};
    while (std::ssize(offsets_) * kPieceFloats < floats) offsets_.push_back(std::ssize(offsets_) * kPieceFloats);
  }
  // Left unwritten, so that the threads take the page faults.
  heads_ = std::make_unique_for_overwrite<Head[]>(next.head);
  lines_ = std::make_unique_for_overwrite<Line[]>(next.floats / kMaxLanes);
  states_ = std::make_unique<std::atomic<State>[]>(next.block);
}

const Calibration* RoundedBlocks::calibration(const WorkTile& work) const {
  return has(work) && head_of(work).state == kReady ? &head_of(work).calibration : nullptr;
}

RoundedBlocks::Slot RoundedBlocks::slot_at(const WorkTile& work, int64_t key) const {
  const ForwardSequence& sequence = *work.plan;
  const Firsts& firsts = firsts_[index_of(work)];
  const int64_t index = work.kv_head * count_blocks(sequence) + (key - sequence.first_key) / sequence.block_keys;
  const int64_t end = sequence.block_end(key);
  return {states_[firsts.block + index],
          lines_[(firsts.floats + index * BlockFloats(plan_.problem, sequence).all) / kMaxLanes].floats,
          {end - sequence.block_keys, std::min(end, sequence.end_key)}};
}

KvBlock RoundedBlocks::block_in(Mainloop& loop, const Slot& slot) const {
  KvBlock block = loop.blocks.at(*loop.work.plan, loop.work.kv_head, slot.keys.begin, slot.keys.end);
  block.packed_keys = slot.packed;
  block.packed_values = slot.packed + BlockFloats(plan_.problem, *loop.work.plan).keys;
  block.calibration = loop.calibration;
  return block;
}

void RoundedBlocks::round_if_empty(Mainloop& loop, const Slot& slot) {
  const auto claim = [](std::atomic<State>& state) {
    State expected = kEmpty;
    return state == kEmpty && state.compare_exchange_strong(expected, kBusy);
  };
  if (!claim(slot.state)) return;
  loop.kernel().pack_block(loop.blocks.readable(loop.kernels, block_in(loop, slot)));
  slot.state = kReady;
  if (Head& head = head_of(loop.work); claim(head.state)) {
    head.calibration = *loop.calibration;
    head.state = kReady;
  }
}

KvBlock RoundedBlocks::get(Mainloop& loop, int64_t key) {
  const WorkTile& work = loop.work;
  const Slot slot = slot_at(work, key);
  // The wait is short, since a thread that rounds a block waits for nothing.
  while (slot.state != kReady) {
    if (key < work.end_key) {
      round_if_empty(loop, slot_at(work, key));
      key = work.plan->block_end(key);
    } else {
      std::this_thread::yield();
    }
  }
  return block_in(loop, slot);
}

Rows RoundedBlocks::footprint(const WorkTile& work, int64_t key) const {
  const Slot slot = slot_at(work, key);
  if (slot.state == kEmpty) return {};
  const auto pieces = static_cast<int>(BlockFloats(plan_.problem, *work.plan).all / kPieceFloats);
  return {slot.packed, offsets_.data(), 1, pieces, kPieceFloats, DType::float32};
}

}  // namespace foveal::cpu
