// The shared memory of the Hopper attention kernel, and the messages that its warps pass there.
#pragma once

#include "backends/cuda/common/kernels/scores.cuh"
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#include "backends/cuda/common/kernels/stored.cuh"
#include "backends/cuda/common/kernels/tile.cuh"
#include "backends/cuda/hopper/kernels/blocks.cuh"

constexpr int QK_PANELS = ceil_div(DIM, 64), V_PANELS = ceil_div(DIM_V, 64);
constexpr int Q_BYTES = 64 * 128 * QK_PANELS, O_BYTES = 64 * 128 * V_PANELS;  // one group's rows
constexpr int K_BYTES = BLOCK_N * 128 * QK_PANELS, V_BYTES = BLOCK_N * 128 * V_PANELS;
constexpr int STAGE_BYTES = K_BYTES + V_BYTES;
constexpr int Q_BUFFERS = Q_STAGES * GROUPS;
constexpr bool STAGED_OUTPUT = O_SLOTS > 0;
constexpr int O_RING = STAGED_OUTPUT ? O_SLOTS : 1;
static_assert(STAGES >= 2 && GROUPS % O_RING == 0 && DIM % 16 == 0 && DIM_V % 16 == 0 && BLOCK_N % 16 == 0, "macros");

// With a block mask, the blocks that one consumer group takes of a segment.
struct GroupBlocks {
  BlockBits bits;
  int of_tile;   // how many the whole tile takes
  int trailing;  // how many of those come after the group's own
  int slot;      // where the stored mask of its first partial block is, or 0; see stored_masks.cuh
};

// One consumer group's rows of a tile, over one segment of its keys.
struct Job {
  static constexpr int NONE = -1;  // as `keys`: there is no more work
  static constexpr int BAD = 1;
  // A segment that CONTINUES sets its sums aside, and one that RESUMES adds those to its own; see carry.cuh.
  static constexpr int RESUMES = 2, CONTINUES = 4;
  // While few blocks are visible there is no need for that: one that FOLLOWS goes on with the sums of one that LEADS.
  static constexpr int FOLLOWS = 8, LEADS = 16;
  static constexpr int SPLIT_SHIFT = 8;  // With SPLITS_KEYS, the bits from here on are the split's number.

  RowSpan rows;
  int position;  // of the first row, with keys numbered from the segment's first
  int first_key, keys;
  int flags;
  GroupBlocks blocks;
  float key_scale, value_scale;  // of an fp8 cache

  // The message may go on with the number of the first row within its sequence, `blocks` and the scales.
  static constexpr bool HAS_MORE = NEEDS_SCORE_INDEX || HAS_BLOCK_MASK;
  static constexpr int SCALES_AT = 32 + (HAS_MORE ? 16 : 0) + (HAS_BLOCK_MASK ? 16 : 0),
                       BYTES = SCALES_AT + (SCALED ? 16 : 0);

  FV_INLINE bool is_segment() const { return SPLITS_KEYS || flags & (RESUMES | CONTINUES); }
  FV_INLINE bool follows() const { return HAS_BLOCK_MASK && flags & FOLLOWS; }
  FV_INLINE bool leads() const { return HAS_BLOCK_MASK && flags & LEADS; }
  FV_INLINE bool is_partial(int block) const { return HAS_BLOCK_MASK && blocks.bits.partial >> block & 1; }
};

FV_INLINE void send(u32 at, RowSpan rows) { store_shared(at, {rows.first, rows.count, rows.head, rows.batch}); }
FV_INLINE RowSpan receive_rows(u32 at) {
  const int4 words = load_shared(at);
  return {words.x, words.y, words.z, words.w};
}

FV_INLINE void send(u32 at, BlockBits block_bits) {
  if (HAS_BLOCK_MASK)
    store_shared(at, {int(block_bits.visible), int(block_bits.visible >> 32), int(block_bits.partial),
                      int(block_bits.partial >> 32)});
}
FV_INLINE BlockBits receive_block_bits(u32 at) {
  const int4 words = HAS_BLOCK_MASK ? load_shared(at) : int4{};
  return {u64(words.y) << 32 | u32(words.x), u64(words.w) << 32 | u32(words.z)};
}

// With a paged cache there are many small copies to start, so the keys and the values have a loader each.
constexpr int LOADERS = PAGED ? 2 : 1;

// How a warp moves rows of a panel that are copied one by one: LANES neighbouring lanes take a row, 16 stored bytes
// each. Those of fp8 land in the first of the two chunks that they fill once they are widened.
struct PanelRow {
  static constexpr int LANES = 64 / PER_VECTOR;

  FV_INLINE static int row() { return threadIdx.x % 32 / LANES; }
  FV_INLINE static int column() { return threadIdx.x % LANES * PER_VECTOR; }
  FV_INLINE static u32 place(int first_row) { return swizzled(BLOCK_N, first_row + row(), column() / 8); }
};

struct Shared {
  static constexpr int MESSAGE_BYTES = PAGED ? 2048 : 1024;  // A job may carry a cache's scales.
  static constexpr int BYTES = Q_BUFFERS * Q_BYTES + O_SLOTS * O_BYTES + STAGES * STAGE_BYTES + MESSAGE_BYTES;
  static_assert(BYTES == SHARED_BYTES &&
                    Q_BUFFERS * (Job::BYTES + 16) + GROUPS * 48 + STAGES * 24 + 48 <= MESSAGE_BYTES,
                "the plan");
  u32 base;

  FV_INLINE u32 q(int buffer) const { return base + buffer * Q_BYTES; }
  FV_INLINE u32 o(int group) const { return q(Q_BUFFERS) + group % O_RING * O_BYTES; }
  FV_INLINE u32 v(int stage) const { return q(Q_BUFFERS) + O_SLOTS * O_BYTES + stage * STAGE_BYTES; }
  FV_INLINE u32 k(int stage) const { return v(stage) + V_BYTES; }

  FV_INLINE u32 job(int buffer) const { return v(STAGES) + buffer * Job::BYTES; }  // scheduler to consumer
  FV_INLINE u32 o_rows(int group) const { return job(Q_BUFFERS) + group * 32; }    // consumer to storer
  FV_INLINE u32 keys() const { return o_rows(GROUPS); }                            // scheduler to loader

  FV_INLINE Barrier keys_full() const { return {keys() + 32}; }
  FV_INLINE Barrier keys_wanted() const { return keys_full()[1]; }
  FV_INLINE Barrier q_full(int buffer) const { return keys_full()[2 + buffer]; }
  FV_INLINE Barrier q_empty(int buffer) const { return q_full(Q_BUFFERS)[buffer]; }
  FV_INLINE Barrier o_full(int group) const { return q_empty(Q_BUFFERS)[group]; }
  FV_INLINE Barrier o_empty(int group) const { return o_full(GROUPS)[group]; }
  FV_INLINE Barrier kv_full(int stage) const { return o_empty(GROUPS)[stage]; }
  FV_INLINE Barrier kv_empty(int stage) const { return kv_full(STAGES)[stage]; }
  // A stage of fp8 is not full until it has been widened.
  FV_INLINE Barrier kv_copied(int stage) const { return FP8 ? kv_empty(STAGES)[stage] : kv_full(stage); }

  FV_INLINE void init_barriers() const {
    keys_full().init(1);
    keys_wanted().init(LOADERS);
    for (int i = 0; i < Q_BUFFERS; ++i) {
      q_full(i).init(1);
      q_empty(i).init(4);
    }
    for (int i = 0; i < GROUPS; ++i) {
      o_full(i).init(128);
      o_empty(i).init(1);
    }
    for (int i = 0; i < STAGES; ++i) {
      kv_copied(i).init(LOADERS * (COPIES_ROWS ? 32 : 1));
      if (FP8) kv_full(i).init(4 * GROUPS);
      kv_empty(i).init(4 * GROUPS);
    }
    fence_barrier_init();
  }
};

// The blocks that a loader still has to load when it asks for the next tile. Finding it takes longer with a block mask.
constexpr int NOTICE = HAS_BLOCK_MASK ? 5 : 2;

// For a loader's warp: waits for the next segment. False if there is none.
FV_INLINE bool receive_keys(Shared sm, u32 parity, RowSpan& keys, Blocks<>& blocks) {
  sm.keys_full().wait(parity);
  const RowSpan sent = receive_rows(sm.keys());
  const u64 visible = HAS_BLOCK_MASK ? uniform_bits(receive_block_bits(sm.keys() + 16).visible) : 0;
  keys = {uniform(sent.first), uniform(sent.count), uniform(sent.head), uniform(sent.batch)};
  blocks = Blocks<>::of(keys.count, visible);
  return keys.count != Job::NONE;
}
