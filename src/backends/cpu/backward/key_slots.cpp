#include "backends/cpu/backward/key_slots.h"

#include <algorithm>

namespace foveal::cpu {

KeySlots::KeySlots(const BackwardPlan& plan) : plan_(plan) {
  if (!plan.problem.chosen) return;
  const int64_t rows = plan.max_dkv_keys + 1;
  size_t bytes = (rows * (dim_ + dim_v_) + kMaxLanes) * sizeof(float);
  memory_.reset(new float[bytes / sizeof(float)]);
  void* start = memory_.get();
  acc_.grad_k = static_cast<float*>(std::align(kCacheLine, bytes - kCacheLine, start, bytes));
  acc_.grad_v = acc_.grad_k + rows * dim_;
}

void KeySlots::allocate(Arena& arena) {
  if (!plan_.problem.chosen) return;
  arena.take(slots_, plan_.max_keys);
  arena.take(keys_, plan_.max_dkv_keys);
  arena.take(block_slots_, plan_.tiles.keys + kOverrun);
}

void KeySlots::start(const BackwardWorkTile& work) {
  work_ = &work;
  used_ = 0;
  std::fill_n(slots_, work.end_key - work.first_key, kNone);
  // A reduction adds up whole ranges of keys.
  for (int64_t key = work.first_key; !work.dkv_ticket.alone() && key < work.end_key; ++key) slot_of(key);
}

int32_t KeySlots::slot_of(int64_t key) {
  int32_t& slot = slots_[key - work_->first_key];
  if (slot != kNone) return slot;
  slot = used_++;
  keys_[slot] = static_cast<int32_t>(key);
  std::fill_n(acc_.grad_k + slot * dim_, dim_, 0.0f);
  std::fill_n(acc_.grad_v + slot * dim_v_, dim_v_, 0.0f);
  return slot;
}

const int32_t* KeySlots::find(const KvBlock& block) {
  const int count = block.keys.count;
  for (int i = 0; i < count; ++i) block_slots_[i] = slot_of(block.listed.keys[i]);
  std::fill_n(block_slots_ + count, kOverrun, used_);  // The products run over into a row that is free.
  return block_slots_;
}

void KeySlots::store(const BackwardEpilogue& epilogue) const {
  epilogue.store_dkv(*work_, 0, used_, acc_, keys_);
  for (int64_t key = work_->first_key; key < work_->end_key; ++key) {
    if (slots_[key - work_->first_key] == kNone) epilogue.clear_keys(*work_, key, key + 1);
  }
}

}  // namespace foveal::cpu
