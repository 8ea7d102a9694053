// Key blocks that the 8-bit kernel has rounded, shared by the query tiles of a KV head. Without them each tile would
// round every block again, which with many threads takes longer than the 8-bit products save. They change no bit.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "backends/cpu/forward/plan.h"

namespace foveal::cpu {

struct Mainloop;

class RoundedBlocks {
 public:
  /// The most that a call spends on them.
  static constexpr int64_t kMaxBytes = int64_t{30} << 20;

  /// What all the KV heads of a sequence would take.
  static int64_t bytes_for(const AttentionProblem& problem, const ForwardSequence& sequence);

  /// For the sequences that have `shares_blocks` and several query tiles.
  explicit RoundedBlocks(const ForwardPlan& plan);

  bool has(const WorkTile& work) const { return !firsts_.empty() && firsts_[index_of(work)].block >= 0; }

  /// That of the work tile's KV head, if another tile has made it and rounded a block by it. Else null.
  const Calibration* calibration(const WorkTile& work) const;

  /// The whole block that holds `key`, packed. While another thread rounds it, this one rounds those that follow.
  KvBlock get(Mainloop& loop, int64_t key);

  /// What to prefetch for that block if it is rounded. Else no rows.
  Rows footprint(const WorkTile& work, int64_t key) const;

 private:
  enum State : uint8_t { kEmpty, kBusy, kReady };

  /// Where a sequence's things begin
  struct Firsts {
    int64_t head, block, floats;
  };

  struct Head {
    std::atomic<State> state = kEmpty;
    Calibration calibration;
  };

  /// One block of a work tile's KV head.
  struct Slot {
    std::atomic<State>& state;
    float* packed;
    Range keys;
  };

  int64_t index_of(const WorkTile& work) const { return work.plan - plan_.sequences.data(); }
  Head& head_of(const WorkTile& work) const { return heads_[firsts_[index_of(work)].head + work.kv_head]; }
  Slot slot_at(const WorkTile& work, int64_t key) const;
  KvBlock block_in(Mainloop& loop, const Slot& slot) const;
  void round_if_empty(Mainloop& loop, const Slot& slot);

  const ForwardPlan& plan_;
  std::vector<Firsts> firsts_;  // By sequence
  std::unique_ptr<Head[]> heads_;
  std::unique_ptr<std::atomic<State>[]> states_;
  struct alignas(kCacheLine) Line {
    float floats[kMaxLanes];
  };
  std::unique_ptr<Line[]> lines_;
  std::vector<int64_t> offsets_;  // Of the pieces of a block, for prefetching
};

}  // namespace foveal::cpu
