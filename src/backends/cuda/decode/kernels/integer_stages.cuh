// Copying a warp's keys and values from an int8 or int4 cache into its own stages of shared memory.
//
// Rows are seldom multiples of 16 bytes, and narrower loads cannot keep memory busy. So a row is copied as the aligned
// chunks of 16 bytes that it touches, and lands with the *skew* that it has within the first of them. Pages lie
// multiples of 16 bytes apart, so a row's skew depends only on its head and its place in a run.
//
// The copies go through L1, since a row shares its first and last sectors with its neighbours. Past L1 they take up to
// 1.5 times as long. A third stage only slows them.
//
// Macros, beside those of runs.cuh:
//   KEY_COLUMNS, VALUE_COLUMNS  the head sizes, rounded up to whole groups
//   STAGES                      that a warp has
#pragma once

#include "backends/cuda/decode/kernels/runs.cuh"

constexpr int STAGE_KEYS = BLOCK_N / WARPS;

template <int FORMAT, int COLUMNS, int ALIGNMENT>
struct StagedRows {
  static constexpr int BYTES = row_bytes(FORMAT, COLUMNS / kGroupColumns);
  static constexpr int CHUNKS = ceil_div(BYTES + 16 - ALIGNMENT, 16), PITCH = 16 * CHUNKS;
  static constexpr int COPIES = ceil_div(RUN * CHUNKS, 32);

  u32 first_skew;
  int stride;
  u32 offsets[COPIES];  // of this lane's chunks, from 16 bytes before a run

  FV_INLINE int skew(int row) const { return (first_skew + row * stride) & (16 - ALIGNMENT); }
  FV_INLINE int place(int row) const { return row * PITCH + skew(row % 4); }

  FV_INLINE void start(const Array& cache, u32 head) {
    first_skew = u32(reinterpret_cast<u64>(address_of<STORED_BITS>(cache, 0, 0, head)));
    stride = int(cache.row_stride);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const u32 chunk = threadIdx.x % 32 + 32 * i, row = chunk / CHUNKS;
      // A row that touches a chunk fewer than others has its last copied twice.
      offsets[i] = 16 + row * stride - skew(row) + 16 * min(chunk % CHUNKS, u32(skew(row) + BYTES - 1) / 16);
    }
  }

  // Rows from `count` on become zeros, which stand for zeros in both formats.
  FV_INLINE void copy(u32 to, const char* run, int count) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const bool exists = 32 * (i + 1) <= RUN * CHUNKS || lane < RUN * CHUNKS - 32 * i;
      asm volatile(
          "{.reg .pred p, z; setp.ne.b32 p, %3, 0; setp.ne.b32 z, %2, 0;"
          "@p cp.async.ca.shared.global.L2::256B [%0], [%1], 16, z;}" ::"r"(to + 16 * (lane + 32 * i)),
          "l"(run - 16 + offsets[i]), "r"(int(count * CHUNKS - lane <= 32 * i)), "r"(int(exists))
          : "memory");
    }
  }
};

struct Stages {
  using Keys = StagedRows<STORED, KEY_COLUMNS, KEY_ALIGNMENT>;
  using Values = StagedRows<STORED_VALUES, VALUE_COLUMNS, VALUE_ALIGNMENT>;
  static constexpr int VALUES_AT = STAGE_KEYS * Keys::PITCH, BYTES_EACH = VALUES_AT + STAGE_KEYS * Values::PITCH;
  // The lanes find a run each, which serves a *round* of blocks.
  static constexpr int RUNS = STAGE_KEYS / RUN, ROUND = 32 / RUNS;

  Keys keys;
  Values values;
  RunFinder finder;
  Run found;
  int used;  // of the round's runs

  // The blocks that a warp goes through, down to `first`, and its keys within each.
  struct Range {
    const SplitKvParams& p;
    const WorkTile& work;
    int first, offset;
  };

  FV_INLINE void look_up_round(const Range& range, int block) {
    const int lane = threadIdx.x % 32, own = block - lane / RUNS;
    finder.look_up(range.p, range.work.tile, own * BLOCK_N + range.offset + lane % RUNS * RUN, own >= range.first);
  }

  FV_INLINE void start(const Range& range, int block) {
    look_up_round(range, block);
    used = 32;
    keys.start(range.p.k, range.work.kv_head(range.p));
    values.start(range.p.v, range.work.kv_head(range.p));
  }

  // For one block after another. Those past the range make empty groups of copies, which keeps the count.
  FV_INLINE void copy(const Range& range, int block, const char* stage) {
    if (block >= range.first) {
      if (__builtin_expect(used == 32, 0)) {
        found = finder.take(range.p, range.work.tile, range.work.kv_head(range.p));
        look_up_round(range, block - ROUND);
        used = 0;
      }
#pragma unroll
      for (int i = 0; i < RUNS; ++i) {
        const Run run = found.of_lane(used++);
        keys.copy(shared_address(stage) + i * RUN * Keys::PITCH, run.k, run.count);
        values.copy(shared_address(stage) + VALUES_AT + i * RUN * Values::PITCH, run.v, run.count);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  FV_INLINE static void await_oldest() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
    __syncwarp();
  }
};
