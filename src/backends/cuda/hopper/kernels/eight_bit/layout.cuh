// The shared memory of the 8-bit Hopper kernel. Its addresses are constants, since the consumers have no register for
// them.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/job.cuh"
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#include "backends/cuda/hopper/kernels/params.h"

constexpr int BLOCK_M = 64 * GROUPS;
static_assert(GROUPS == 2, "macros");
// With registers to spare, a tile's last P V shares a step with the next one's first Q K^T.
constexpr bool JOINS_TILES = DIM <= 128 && DIM_V <= 128;
// Then the queries are needed early, and are copied here ahead of time.
constexpr bool STAGES_QUERIES = JOINS_TILES && MAPS_QUERIES;

using QueryTile = ByteTile<64, DIM>;
// wgmma takes 8 rows at a time. Those under the row of ones only reach columns that nothing reads.
using StagedValues = ByteTile<DIM_V, BLOCK_N, 8>;

// With a mask function, what the loader says of a stage's keys.
struct alignas(16) BlockNote {
  static constexpr int PARTIAL = 1, LAST = 2;
  int block, flags;
  u32 slots[GROUPS];  // of the groups' stored masks, or 0; see stored_masks.cuh
};

// A stage has what one step needs: the values of the block before, and the keys of this one with its header.
struct Shared {
  static constexpr u32 START = 1024;  // where the dynamic memory of an sm_90 kernel begins
  static constexpr int VALUES_AT = KeyTile::BYTES + 1024, STAGE = VALUES_AT + StagedValues::BYTES;
  static constexpr int RAW_QUERIES = STAGES_QUERIES ? 64 * 2 * DIM : 0;  // a group's
  static constexpr int JOBS = 4;  // A job is read until the next one's queries have been.
  static constexpr int MESSAGE_BYTES = 3072;
  static_assert(STAGES * STAGE + GROUPS * (QueryTile::BYTES + RAW_QUERIES) + MESSAGE_BYTES == SHARED_BYTES, "the plan");

  FV_INLINE static constexpr u32 keys(int stage) { return START + stage * STAGE; }
  FV_INLINE static constexpr u32 header(int stage) { return keys(stage) + KeyTile::BYTES; }
  FV_INLINE static constexpr u32 note(int stage) { return header(stage) + sizeof(BlockHeader); }
  FV_INLINE static Barrier full(int stage) { return {note(stage) + 16}; }
  FV_INLINE static Barrier keys_empty(int stage) { return full(stage)[1]; }
  FV_INLINE static Barrier values_empty(int stage) { return full(stage)[2]; }
  FV_INLINE static constexpr u32 values(int stage) { return keys(stage) + VALUES_AT; }
  // 128 bytes that wgmma repeats. compute-sanitizer checks them as a whole operand, so that much memory must follow.
  FV_INLINE static constexpr u32 all_255() { return header(0) + 512; }

  FV_INLINE static constexpr u32 queries(int group) { return keys(STAGES) + group * QueryTile::BYTES; }
  FV_INLINE static constexpr u32 raw_queries(int group) { return queries(GROUPS) + group * RAW_QUERIES; }

  FV_INLINE static constexpr u32 messages() { return raw_queries(GROUPS); }
  FV_INLINE static Barrier job_full() { return {messages()}; }
  FV_INLINE static Barrier job_empty() { return job_full()[1]; }
  FV_INLINE static Job& job(u32 number) {
    return *static_cast<Job*>(__cvta_shared_to_generic(messages() + 256 + number % JOBS * sizeof(Job)));
  }
  // What score_of_centre gave for a row of that job
  FV_INLINE static u32 centre_score(u32 number, int row) { return messages() + 512 + 4 * (number % 2 * BLOCK_M + row); }
  // With STAGES_QUERIES, the first two arrays of a Calibration
  FV_INLINE static constexpr u32 calibration() { return messages() + 1536; }
  static_assert(JOBS * sizeof(Job) <= 256 && 1536 + 4 * DIM <= MESSAGE_BYTES, "the messages");

  FV_INLINE static void init() {
    if (threadIdx.x < 8) store_shared(all_255() + 16 * threadIdx.x, {-1, -1, -1, -1});
    if (const int stage = threadIdx.x; stage < STAGES) {
      full(stage).init(2);
      keys_empty(stage).init(4 * GROUPS);
      values_empty(stage).init(4 * GROUPS);
    }
    if (threadIdx.x == 0) {
      job_full().init(1);
      job_empty().init(4 * GROUPS + 1);
    }
    fence_barrier_init();
    fence_async_proxy();
  }

  // For a whole warp. Returns the job's keys, and job 0 is the first.
  FV_INLINE static int await_job(u32 number) {
    job_full().wait(number % 2);
    return uniform(job(number).keys);
  }
};

// A tile without keys still takes one step, on whatever its stage holds.
FV_INLINE int last_block(int keys) { return u32(max(keys, 1) - 1) / BLOCK_N; }
