// The shared memory of the Hopper backward kernel, and the message that its loader leaves there.
#pragma once

#include "backends/cuda/common/kernels/backward/addends.cuh"
#include "backends/cuda/common/kernels/backward/work_tile.cuh"
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#include "backends/cuda/hopper/kernels/params.h"

// Side 0 is q and k, and side 1 is dO and v.
template <int SIDE>
constexpr int PANELS = ceil_div(SIDE ? DIM_V : DIM, 64);

constexpr int ROW_BYTES = 128 * (PANELS<0> + PANELS<1>);
constexpr int OWN_BYTES = OWN_ROWS * ROW_BYTES, STAGE_BYTES = BLOCK_N * ROW_BYTES;
constexpr int STATISTICS_BYTES = BY_KEYS ? BLOCK_N / kMmaRows * ROW_TILE_BYTES : 0;
constexpr int ADDEND_BYTES = ADDENDS ? BLOCK_N / kMmaRows * kRowTileAddendBytes : 0;
constexpr int ROW_TILE_PANEL_BYTES = 16 * 128;
// What the groups hand each other: dS in 16-bit, or weights in float32.
constexpr int HAND_SLOTS = ADDS_DQ ? 2 : 1;
constexpr int HAND_BYTES = ADDS_DQ ? OWN_ROWS * 128 : PAIRED ? 64 * BLOCK_N * 4 : 0;

static_assert(OWN_ROWS == (PAIRED ? 64 : 64 * GROUPS) && (!PAIRED || (GROUPS == 2 && BY_KEYS && !ADDS_DQ)), "macros");
static_assert(!ADDS_DQ || (BY_KEYS && BLOCK_N == 64 && (PANELS<0> == 1 || PANELS<0> == GROUPS)), "macros");
static_assert(STAGES >= 2 && (STAGING > 0 || !BY_KEYS), "macros");

struct Maps {
  TensorMap own[2], streamed[2], results[2];
};

constexpr int NO_MORE_WORK = -1;  // as WorkTile::steps

// Offsets are from the start of shared memory.
struct Offsets {
  static constexpr int STREAMED = OWN_BYTES, HANDED = STREAMED + STAGES * STAGE_BYTES;
  static constexpr int STAGED = HANDED + HAND_SLOTS * HAND_BYTES;
  static constexpr int ADDED = STAGED + 4 * GROUPS * STAGING * ROW_TILE_PANEL_BYTES;
  static constexpr int STATISTICS = ADDED + STAGES * ADDEND_BYTES;
  static constexpr int WORK_TILES = STATISTICS + STAGES * STATISTICS_BYTES,
                       BARRIERS = WORK_TILES + 2 * sizeof(WorkTile);
  static_assert(WORK_TILES + 256 == SHARED_BYTES && BARRIERS + 16 * (1 + STAGES + HAND_SLOTS) <= SHARED_BYTES,
                "the plan");

  FV_INLINE static constexpr int own(int side) { return side * OWN_ROWS * 128 * PANELS<0>; }
  FV_INLINE static constexpr int streamed(int side) { return STREAMED + side * BLOCK_N * 128 * PANELS<0>; }
};

struct Shared {
  u32 base;

  FV_INLINE u32 own(int side) const { return base + Offsets::own(side); }
  FV_INLINE u32 streamed(int side, int stage) const { return base + Offsets::streamed(side) + stage * STAGE_BYTES; }
  FV_INLINE u32 handed(int slot) const { return base + Offsets::HANDED + slot * HAND_BYTES; }
  FV_INLINE u32 staging(int warp) const { return base + Offsets::STAGED + warp * STAGING * ROW_TILE_PANEL_BYTES; }
  FV_INLINE u32 addends(int stage) const { return base + Offsets::ADDED + stage * ADDEND_BYTES; }
  FV_INLINE u32 statistics(int stage) const { return base + Offsets::STATISTICS + stage * STATISTICS_BYTES; }
  // Work tiles are double-buffered, so that one can be read again while the next is on its way.
  FV_INLINE u32 work_tile(u32 parity) const { return base + Offsets::WORK_TILES + parity * sizeof(WorkTile); }

  FV_INLINE Barrier own_full() const { return {base + Offsets::BARRIERS}; }
  FV_INLINE Barrier own_empty() const { return own_full()[1]; }
  FV_INLINE Barrier full(int stage) const { return own_full()[2 + stage]; }
  FV_INLINE Barrier empty(int stage) const { return full(STAGES)[stage]; }
  FV_INLINE Barrier hand_full(int slot) const { return empty(STAGES)[slot]; }
  FV_INLINE Barrier hand_empty(int slot) const { return hand_full(HAND_SLOTS)[slot]; }

  FV_INLINE void init_barriers() const {
    own_full().init(1);
    own_empty().init(4 * GROUPS);
    for (int i = 0; i < STAGES; ++i) {
      full(i).init(1);
      empty(i).init(4 * GROUPS);
    }
    for (int i = 0; i < HAND_SLOTS; ++i) {
      hand_full(i).init(PAIRED ? 128 : 128 * GROUPS);
      hand_empty(i).init(PAIRED ? 128 : 4 * PANELS<0>);
    }
    fence_barrier_init();
  }
};

FV_INLINE void send(u32 at, const WorkTile& s) {
  store_shared(at, {s.batch, s.head, s.first_row, s.stored});
  store_shared(at + 16, {s.live, s.index, s.position, s.row_tile});
  store_shared(at + 32, {s.streamed_row, s.streamed_index, s.streamed, s.split});
  store_shared(at + 48, {s.first_step, s.steps, s.bad, s.first_word});
}

FV_INLINE WorkTile receive_work_tile(u32 at) {
  const int4 a = load_shared(at), b = load_shared(at + 16), c = load_shared(at + 32), d = load_shared(at + 48);
  return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z, c.w, d.x, d.y, d.z, d.w};
}
