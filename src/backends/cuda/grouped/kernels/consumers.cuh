// The two consumer warpgroups of the grouped attention kernel, which have the same 64 rows.
#pragma once

#include "backends/cuda/common/kernels/chosen/block.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"
#include "backends/cuda/common/kernels/sm90/async_copy.cuh"
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#include "backends/cuda/grouped/kernels/output.cuh"

// Passes a block's probabilities and the state of the softmax from each thread of the score warpgroup to its
// counterpart. The two warpgroups have the buffer in turn, and between splits the receiver has it.
struct Relay {
  static constexpr int SENDER = 0, RECEIVER = 1, SLICES = BLOCK_N / 16;
  const Shared sm;

  FV_INLINE u32 of_warp() const { return sm.relay() + threadIdx.x / 32 % 4 * (Shared::RELAY_BYTES / 4); }
  FV_INLINE u32 at(int slice) const { return of_warp() + (slice * 32 + threadIdx.x % 32) * 16; }

  FV_INLINE void write(const Probabilities& probs, const LazySoftmax& softmax) const {
    ping_pong_wait(SENDER);
#pragma unroll
    for (int k = 0; k < SLICES; ++k)
      store_shared(at(k), {int(probs[k][0]), int(probs[k][1]), int(probs[k][2]), int(probs[k][3])});
    store_shared(at(SLICES), {__float_as_int(softmax.row_max[0]), __float_as_int(softmax.row_max[1]),
                              __float_as_int(softmax.row_sum[0]), __float_as_int(softmax.row_sum[1])});
  }
  FV_INLINE static void send(bool when) {
    if (when) ping_pong_pass<2>(SENDER);
  }

  FV_INLINE static void ask(bool when) {
    if (when) ping_pong_pass<2>(RECEIVER);
  }
  FV_INLINE void receive(Probabilities& probs, float (&row_max)[2], float (&row_sum)[2]) const {
    ping_pong_wait(RECEIVER);
    const int4 state = load_shared(at(SLICES));
    row_max[0] = __int_as_float(state.x), row_max[1] = __int_as_float(state.y);
    row_sum[0] = __int_as_float(state.z), row_sum[1] = __int_as_float(state.w);
#pragma unroll
    for (int k = 0; k < SLICES; ++k) {
      const int4 words = load_shared(at(k));
      probs[k][0] = words.x, probs[k][1] = words.y, probs[k][2] = words.z, probs[k][3] = words.w;
    }
  }
};

// Computes the scores and the softmax, and accumulates the output's high columns.
//
// ptxas 13.0 can give Q's registers to the probabilities if all of Q is in registers; see paired.cu. It does not for
// the one panel that is held here.
struct ScoreGroup {
  static constexpr int PANELS = DIM / 64, Q_HELD = DIM - Q_SHARED;

  const SplitKvParams& p;
  const Shared sm;

  Ring<STAGES> ring;
  OutputColumns<true> output;
  Accumulator<BLOCK_N> s;
  OperandA<(Q_HELD > 0 ? Q_HELD : 16)> q;
  ScoreRow rows[2];

  FV_INLINE const char* query_at(const WorkTile& work, int row) const {
    const WorkTile::Place place = work.place(p, row);
    return place.present ? address_of<ELEMENT>(p.q, work.tile.batch, work.tile.first_q + place.query, place.head)
                         : nullptr;
  }

  // Four lanes copy each row. A warp writes only its own rows, here and in the epilogue.
  FV_INLINE void copy_queries(const WorkTile& work) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const char* from = query_at(work, own_row(r));
      const int first = threadIdx.x % 4;
#pragma unroll
      for (int chunk = 0; chunk < Q_SHARED / 8; chunk += 4) {
        const u32 to =
            sm.q() + chunk / 8 * CTA_ROWS * 128 + swizzled(CTA_ROWS, own_row(r) % CTA_ROWS, chunk % 8 + first);
        copy_or_zero(to, from + 16 * (first + chunk), !from || (PADDED && 8 * (first + chunk) >= p.dim));
      }
#pragma unroll
      for (int i = 2 * r; i < Q_HELD / 2; i += 4) {
        const int column = Q_SHARED + first_column() + column_of(i);
        pair_at(q, i) = from && (!PADDED || column < p.dim) ? load_bits<kFloat32>(from + 2 * column) : 0;
      }
    }
  }

  // `has_unsent` is whether the block before is still in the relay.
  FV_INLINE void mma_QKt(Ring<STAGES> stage, bool has_unsent) {
    const Operand<CTA_ROWS> queries(sm.without_rank().q() / 16);
    const Operand<BLOCK_N> keys(sm.without_rank().at(stage.slot, Part::keys(0)) / 16);
    const auto part_at = [](int step) { return Part::keys(64 * key_panel_at(step)); };
#pragma unroll
    for (int step = 0; step < PANELS; ++step) {
      const bool starts_part = step == 0 || part_at(step).index != part_at(step - 1).index;
      const bool ends_part = step == PANELS - 1 || part_at(step).index != part_at(step + 1).index;
      const bool releases = starts_part && step > 0 && !part_at(step - 1).has_values();
      if (starts_part) {
        sm.full(stage.slot, part_at(step)).wait(stage.parity);
        wgmma_fence();
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = 4 * key_panel_at(step) + i;
        if (k < Q_SHARED / 16) {
          wgmma<false, false>(s, queries.slice(k), keys.slice(k), step + i > 0);
        } else {
          wgmma<false>(s, q[i], keys.slice(k), true);
        }
      }
      if (ends_part || releases) wgmma_commit();
      if (releases) {
        wgmma_wait<1>();
        sm.release(stage.slot, part_at(step - 1));
      }
    }
    Relay::send(has_unsent);
    wgmma_wait<0>();
    pin(s);
    if (!part_at(PANELS - 1).has_values()) sm.release(stage.slot, part_at(PANELS - 1));
  }

  FV_INLINE void run(const Split& split) {
    BlockWalk walk(p, split);
    const WorkTile& work = split.work;
    const Tile& t = work.tile;
    copy_queries(work);
    const auto position = [&](int row) { return work.place(p, row).position; };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const WorkTile::Place place = work.place(p, own_row(r));
      rows[r] = ScoreRow::at(p, place.batch, place.head, place.index, place.position, t.first_key);
    }
    const int keys = uniform(t.keys), last_row = min(first_row_of_warp() + 16, t.rows - t.row) - 1;
    const FullKeys full = FullKeys::of(p, uniform(position(first_row_of_warp())), uniform(position(last_row)), keys);
    const float key_scale = scale_of(p.paging.k, work.kv_head(p));
    await_async_copies();
    fence_async_proxy();
    await_group(0);

#if CHOSEN
    const int members[2] = {member_of(p, work, own_row(0)), member_of(p, work, own_row(1))};
#endif
    const int first_key = walk.key;
    const bool staggered = is_staggered(p, t);
    output.run(p, split, walk, sm.q() + first_row_of_warp() % CTA_ROWS * 128, [&] {
      const auto stage = ring.take();
      const int key = walk.key;
      [[maybe_unused]] const bool partial = HAS_MASK_FUNCTION && walk.blocks.is_partial(key);
      walk.advance();
#if CHOSEN
      ListedBlock<BLOCK_N / 2> block;
      block.fetch(p.lists, work.list, members, key);
#endif
      mma_QKt(stage, staggered && key != first_key);
#pragma unroll
      for (int i = 0; FP8 && i < BLOCK_N / 2; ++i) s[i] *= key_scale;
#if CHOSEN
      block.score(s, p, work.list, t, rows);
#else
      apply_score_steps(s, p, rows, key, {});
      if (partial) mask_by_function(s, p, rows, key);
      if (!full.cover(key, BLOCK_N)) mask_by_position(s, p, rows, key, {keys, keys});
#endif
      Probabilities probs;
      output.softmax.step(s, output.o, p.rate, probs);
      Relay{sm}.write(probs, output.softmax);
      Relay::send(!staggered || !walk.more());
      if constexpr (V_HIGH > 0) output.accumulate_PV(sm, stage, probs);
    });
  }
};

// Accumulates the output's low columns, and stores the rows' statistics.
struct ValueGroup {
  const SplitKvParams& p;
  const Shared sm;

  Ring<STAGES> ring;
  OutputColumns<false> output;

  FV_INLINE void run(const Split& split) {
    BlockWalk walk(p, split);
    Relay::ask(walk.more());
    output.run(p, split, walk, Relay{sm}.of_warp(), [&] {
      walk.advance();
      Probabilities probs;
      float raised[2];
      float(&row_max)[2] = output.softmax.row_max;
      Relay{sm}.receive(probs, raised, output.softmax.row_sum);
      Relay::ask(walk.more());
      if (any_lane(raised[0] != row_max[0] || raised[1] != row_max[1])) {
        float factor[2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          factor[r] = fast_exp2((row_max[r] - finite_or_zero(raised[r])) * p.rate);
          row_max[r] = raised[r];
        }
#pragma unroll
        for (int i = 0; i < V_LOW / 2; ++i) output.o[i] *= factor[row_of(i)];
      }
      output.accumulate_PV(sm, ring.take(), probs);
    });
  }
};
