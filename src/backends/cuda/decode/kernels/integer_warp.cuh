// A warp of attention.cu, for an int8 or int4 cache. It computes in bfloat16.
//
// Turning codes into numbers is most of its work, so it does that once for all of a tile's rows. Keys and values wait
// in shared memory, and both products are transposed, which makes a row tile 8 rows and not 16. A thread still has two
// rows of each: 2t and 2t + 1 for lane t of a quad.
//
// Macros, beside those of integer_stages.cuh:
//   QUERY  the dtype of q, if it is the caller's. The kernel then rotates it, and restores the output.
#pragma once

#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/mma.cuh"
#include "backends/cuda/common/kernels/rotation.cuh"
#include "backends/cuda/common/kernels/scores.cuh"
#include "backends/cuda/decode/kernels/integer_operands.cuh"
#include "backends/cuda/decode/kernels/integer_stages.cuh"
#include "backends/cuda/decode/kernels/team.cuh"

constexpr int ROW_TILES = BLOCK_M / 8, KEY_TILES = STAGE_KEYS / 16;
static_assert(BLOCK_M % 8 == 0 && BLOCK_N % (16 * WARPS) == 0, "the plan");

struct TeamMemory {
  uint4 q[ROW_TILES][DIM / 32][32];  // each lane's B operands for two slices
  union {
    char stages[STAGES * Stages::BYTES_EACH];
    WarpResults results;
  } warps[WARPS];
};

// d += a b, where d has its elements in the order of an Accumulator's: a row's two are neighbours.
FV_INLINE void mma_transposed(float* d, const u32 (&a)[4], const u32* b) {
  float tile[4] = {d[0], d[2], d[1], d[3]};
  mma(tile, a, b);
  d[0] = tile[0], d[2] = tile[1], d[1] = tile[2], d[3] = tile[3];
}

// Of 8 x 8 numbers of 16 bits.
FV_INLINE u32 transposed(u32 pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

struct Warp {
  using Scores = float[ROW_TILES][4 * KEY_TILES];
  using Probabilities = u32[ROW_TILES][KEY_TILES][2];

  const SplitKvParams& p;
  const WorkTile work;
  const Member member;
  TeamMemory& memory;

  Stages stages;
  ScoreRow rows[ROW_TILES][2];
  LazySoftmax softmax[ROW_TILES];
  float o[ROW_TILES][DIM_V / 4];

  FV_INLINE static int own_row(int row_tile, int r) { return 8 * row_tile + first_column() + r; }

  FV_INLINE void reset() {
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      softmax[m].reset();
      softmax[m].unsafe_shift = true;
#pragma unroll
      for (float& value : o[m]) value = 0;
    }
  }

  // The place of a vector of q: with the lane that has the same columns of the keys.
  template <int FIRST = 0>
  FV_INLINE uint4& query_place(u32 row, u32 column) const {
    using Part = typename KeyOperands<FIRST>::Part;
    if constexpr (!Part::IS_LAST) {
      if (column >= FIRST + SECTION) return query_place<FIRST + SECTION>(row, column);
    }
    const u32 within = column - FIRST;
    return memory.q[row / 8][FIRST / 32 + Part::element_with(within) / 8][row % 8 * 4 + Part::lane_with(within)];
  }

  // The team's threads take a vector each at a time.
  FV_INLINE void load_queries() const {
    constexpr u32 PER_ROW = DIM / VECTOR;
    const Tile& t = work.tile;
#pragma unroll 1
    for (u32 first = 32 * member.warp; first < BLOCK_M * PER_ROW; first += 32 * WARPS) {
      const u32 index = first + member.lane, row = index / PER_ROW, column = index % PER_ROW * VECTOR;
      const WorkTile::Place at = work.place(p, row);
      const Place place = {u32(t.batch), u32(t.first_q + at.query), u32(at.head)};
      float x[VECTOR];
#ifdef QUERY
      load_rotated<QUERY>(x, p.q, place, column, at.present ? p.dim : 0);
#else
      load_vector<ELEMENT>(x, p.q, place, column, at.present ? p.dim : 0);
#endif
      query_place(row, column) = {pack<ELEMENT>(x[0], x[2]), pack<ELEMENT>(x[1], x[3]), pack<ELEMENT>(x[4], x[6]),
                                  pack<ELEMENT>(x[5], x[7])};
    }
    member.await_team();
  }

  template <int FIRST = 0>
  FV_INLINE void accumulate_KQt(Scores& s, const char* stage) const {
    using Part = typename KeyOperands<FIRST>::Part;
    KeyOperands<FIRST> keys[KEY_TILES];
#pragma unroll
    for (int n = 0; n < KEY_TILES; ++n) keys[n].load([&](int key) { return stage + stages.keys.place(16 * n + key); });
#pragma unroll
    for (int slice = 0; slice < Part::OWN / 4; slice += 2) {
      if (Part::column(4 * slice) >= Part::PRESENT) continue;
      uint4 q[ROW_TILES];
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) q[m] = memory.q[m][FIRST / 32 + slice / 2][member.lane];
#pragma unroll
      for (int i = 0; i < 2 * KEY_TILES; ++i) {
        const int n = i % KEY_TILES, second = i / KEY_TILES;
        u32 a[4];
        keys[n].operand(a, slice + second);
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) {
          const u32 b[2] = {second ? q[m].z : q[m].x, second ? q[m].w : q[m].y};
          mma_transposed(s[m] + 4 * n, a, b);
        }
      }
    }
    if constexpr (!Part::IS_LAST) accumulate_KQt<FIRST + SECTION>(s, stage);
  }

  // The stage starts at `key`.
  FV_INLINE void score(Scores& s, int key, bool full) const {
    // The score steps add first_column(), but here it is the quad that says which two keys a thread has.
    const int start = key + member.lane / 4 * 2 - first_column();
    auto& tiles = reinterpret_cast<Accumulator<8>(&)[ROW_TILES][KEY_TILES]>(s);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
      for (float& product : s[m]) product *= power_of_two(SHRINK_BITS);
#pragma unroll
      for (int n = 0; n < KEY_TILES; ++n) apply_score_steps(tiles[m][n], p, rows[m], start + 16 * n, {});
    }
    if (full) return;
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
#pragma unroll
      for (int n = 0; n < KEY_TILES; ++n)
        mask_by_position(tiles[m][n], p, rows[m], start + 16 * n, {work.tile.keys, work.tile.keys});
    }
  }

  // Turns scores into the B operands of V^T P^T, and rescales the output if it must.
  FV_INLINE void online_softmax(Scores& s, Probabilities& probs) {
    LazySoftmax::Shift shifts[ROW_TILES];
    LazySoftmax::prepare</*TRANSPOSED=*/true>(softmax, s, o, p.rate, shifts);
#pragma unroll
    for (int m = 0; m < ROW_TILES; ++m) {
      // The weights make up for the shrunk values.
      const LazySoftmax::Shift shift = {{shifts[m].by_row[0] + SHRINK_BITS, shifts[m].by_row[1] + SHRINK_BITS}};
      float total[2];
      LazySoftmax::exponentiate(s[m], p.rate, shift, total, [&](int i, float a, float b) {
        s[m][i] = a;
        s[m][i + 1] = b;
      });
      softmax[m].add({total[0] * power_of_two(-SHRINK_BITS), total[1] * power_of_two(-SHRINK_BITS)});
#pragma unroll
      for (int i = 0; i < 2 * KEY_TILES; ++i) {
        const float* weights = s[m] + i / 2 * 4 + i % 2;
        probs[m][i / 2][i % 2] = transposed(pack<ELEMENT>(weights[0], weights[2]));
      }
    }
  }

  template <int FIRST = 0>
  FV_INLINE void accumulate_VtPt(const Probabilities& probs, const char* stage) {
    using Part = typename ValueOperands<FIRST>::Part;
#pragma unroll
    for (int n = 0; n < KEY_TILES; ++n) {
      ValueOperands<FIRST> values;
      values.load([&](int key) { return stage + Stages::VALUES_AT + stages.values.place(16 * n + key); });
#pragma unroll
      for (int tile = 0; tile < Part::OWN / 2; ++tile) {
        u32 a[4];
        values.operand(a, tile);
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m) mma_transposed(o[m] + FIRST / 4 + 4 * tile, a, probs[m][n]);
      }
    }
    if constexpr (!Part::IS_LAST) accumulate_VtPt<FIRST + SECTION>(probs, stage);
  }

  // Goes through the blocks from `end` down to `first`.
  FV_INLINE void mainloop(int first, int end) {
    const Tile& t = work.tile;
    const Stages::Range range = {p, work, first, member.warp * STAGE_KEYS};
    const auto stage_at = [&](int byte) { return memory.warps[member.warp].stages + byte; };
    int block = end - 1;
    stages.start(range, block);
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) stages.copy(range, block - i, stage_at(i * Stages::BYTES_EACH));
    load_queries();
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const WorkTile::Place place = work.place(p, own_row(i / 2, i % 2));
      rows[i / 2][i % 2] = ScoreRow::at(p, t.batch, place.head, place.index, place.position, t.first_key);
    }
    const int last_row = min(t.rows - t.row, BLOCK_M) - 1;
    const FullKeys full = FullKeys::of(p, work.place(p, 0).position, work.place(p, last_row).position, t.keys);

    Carry<DIM_V / 4> carry[ROW_TILES];
    int byte = 0;
    for (bool resumed = false;; resumed = true) {
      const int stop = max(first, block + 1 - SEGMENT_KEYS / STAGE_KEYS);
#pragma unroll 1
      for (; block >= stop; --block) {
        const char* stage = stage_at(byte);
        const int key = block * BLOCK_N + range.offset;
        Scores s = {};
        Probabilities probs;
        Stages::await_oldest();
        accumulate_KQt(s, stage);
        score(s, key, full.cover(key, STAGE_KEYS));
        online_softmax(s, probs);
        accumulate_VtPt(probs, stage);
        member.await_other_lines();  // and for its own lanes, which have read the stage
        stages.copy(range, block - STAGES, stage);
        byte = byte == (STAGES - 1) * Stages::BYTES_EACH ? 0 : byte + Stages::BYTES_EACH;
      }
#pragma unroll
      for (int m = 0; m < ROW_TILES; ++m) {
        if (resumed) carry[m].add_to(softmax[m], o[m], p.rate);
        if (block >= first) carry[m].keep(softmax[m], o[m]);
      }
      if (block < first) return;
      reset();
    }
  }

  template <int FIRST = 0>
  FV_INLINE static void write_row(float* to, const float (&o)[DIM_V / 4], int r) {
    using Values = ValueOperands<FIRST>;
#pragma unroll
    for (int i = 0; i < Values::Part::OWN; ++i) to[Values::column(i)] = o[FIRST / 4 + i / 2 * 4 + 2 * r + i % 2];
    if constexpr (!Values::Part::IS_LAST) write_row<FIRST + SECTION>(to, o, r);
  }

  FV_INLINE void write_partial(WarpResults& results) const {
    const bool bad = stages.finder.report(p, work.tile);
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; ++i) {
      const int m = i / 2, r = i % 2;
      float sum = softmax[m].row_sum[r];
#pragma unroll
      for (int bit = 4; bit < 32; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
      float* to = results[own_row(m, r)];
      write_row(to, o[m], r);
      to[DIM_V] = softmax[m].row_max[r];
      to[DIM_V + 1] = bad ? not_a_number() : sum;
    }
  }
};
