// The warps that fill the grouped attention kernel's ring of keys and values. Each keeps to one Part.
//
// Keys past the tile's last load as zeros, and so do those of a bad page, which marks its tile as bad.
#pragma once

#include "backends/cuda/common/kernels/sm90/async_copy.cuh"
#include "backends/cuda/common/kernels/sm90/tma.cuh"
#include "backends/cuda/grouped/kernels/layout.cuh"

// Where a key lies in k and v. In a cache, the batch row is its page.
struct KeyPlace {
  u32 batch, row;
  bool present;

  // By a whole warp. `t` is in the queue, where the consumers find it marked once they have this block.
  FV_INLINE static KeyPlace of(const AttentionParams& p, Tile& t, int key) {
    const u32 number = t.first_key + key;
    const bool wanted = key < t.keys;
    if (!PAGED) return {u32(t.batch), t.first_k + number, wanted};
    const u32 entry = number / p.paging.page_size;
    const i64 page = wanted ? load_page(p.paging, t.batch, entry) : -1;
    const bool present = is_page(p.paging, page);
    if (__builtin_expect(wanted && !present, 0)) {
      report_index(p.faults, kBlockTable, t.batch, page);
      t.bad = true;
      __threadfence_block();
    }
    __syncwarp();
    return {present ? u32(page) : 0, number - entry * p.paging.page_size, present};
  }
};

// Eight neighbouring lanes take 128 bytes of a stored row, a vector each. Those fill a panel, or in fp8 two, and land
// in the first. Were they to land apart, cp.async would run at half its speed.
struct RowVector {
  static constexpr int PANELS = FP8 ? 2 : 1, STEPS = ceil_div(Part::MOST_PANELS, PANELS);

  FV_INLINE static int column() { return threadIdx.x % 8 * PER_VECTOR; }
  FV_INLINE static bool exists(Part part, int step) { return step * PANELS + column() / 64 < part.panels(); }
  FV_INLINE static u32 place(int row) { return swizzled(BLOCK_N, row, threadIdx.x % 8); }
};

// Copies each key from an address of its own, with cp.async. So it takes pages of any size.
struct RowLoader {
  static constexpr int ROWS = BLOCK_N / WARPS_FOR_PART, HELD = ceil_div(ROWS, 32), AT_ONCE = ROWS < 32 ? ROWS : 32;
  static_assert(HELD <= 2, "macros");

  const SplitKvParams& p;
  const Shared sm;
  const Part part;
  const int first_row;
  Ring<STAGES> ring;

  // Lane l gives the starts of rows l, l + 32 and so on, or null for zeros.
  FV_INLINE void copy_rows(const char* const (&starts)[HELD]) {
    const int columns = (part.of_values() ? p.dim_v : p.dim) - part.column() - RowVector::column();
    const int own_row = threadIdx.x % 32 / 8;
    const auto stage = ring.take();
    sm.empty(stage.slot, part).wait(stage.parity ^ 1);
#pragma unroll 1
    for (int first = 0; first < ROWS; first += AT_ONCE) {
      const u64 held = reinterpret_cast<u64>(HELD > 1 && first >= 32 ? starts[HELD - 1] : starts[0]);
#pragma unroll
      for (int row = 0; row < AT_ONCE; row += 4) {
        const u64 start = __shfl_sync(ALL_LANES, held, first + row + own_row);
        const char* from = reinterpret_cast<const char*>(start) + RowVector::column() * STORED_SIZE;
        const u32 to =
            sm.at(stage.slot, part) + RowVector::place(row % 8 + own_row) + (first_row + first + row / 8 * 8) * 128;
#pragma unroll
        for (int step = 0; step < RowVector::STEPS; ++step) {
          const bool zeros = start == 0 || (PADDED && step * RowVector::PANELS * 64 >= columns);
          copy_or_zero(to + step * RowVector::PANELS * PANEL_BYTES, from + step * 128, zeros,
                       RowVector::exists(part, step));
        }
      }
    }
    arrive_after_copies(sm.copied(stage.slot, part));
  }

  FV_INLINE void prefetch(const char* row) const {
#pragma unroll
    for (int step = 0; step < RowVector::STEPS; ++step) {
      if (step * RowVector::PANELS < part.panels()) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 128 * step));
    }
  }

  FV_INLINE void run(Split& split) {
    const Array& array = part.of_values() ? p.v : p.k;
    const u32 head = split.work.kv_head(p);
    const bool staggered = is_staggered(p, split.work.tile);
    const auto row_at = [&](int i) { return first_row + (32 * i + threadIdx.x % 32) % ROWS; };
    BlockWalk walk(p, split);
#if CHOSEN
    u32 units[HELD];  // The list is read a block ahead.
#pragma unroll
    for (int i = 0; i < HELD; ++i) units[i] = split.work.list.unit_to_read(p.lists, walk.key + row_at(i));
#endif
#pragma unroll 1
    for (; walk.more(); walk.advance()) {
      const char* starts[HELD];
#pragma unroll
      for (int i = 0; i < HELD; ++i) {
#if CHOSEN
        const int number = KeyList::key_in(split.work.tile, units[i], row_at(i));
        units[i] = split.work.list.unit_to_read(p.lists, walk.key - BLOCK_N + row_at(i));
#else
        const int number = walk.key + row_at(i);
#endif
        const KeyPlace key = KeyPlace::of(p, split.work.tile, number);
        starts[i] = key.present ? address_of<STORED_BITS>(array, key.batch, key.row, head) + part.column() * STORED_SIZE
                                : nullptr;
        if (staggered && key.present) prefetch(starts[i]);
      }
      copy_rows(starts);
    }
  }

  FV_INLINE void finish() const { await_async_copies(); }
};

// The warpgroup that turns fp8 into elements where it landed, in the order in which the products need the parts.
struct Widener {
  const SplitKvParams& p;
  const Shared sm;
  Ring<STAGES> ring;

  FV_INLINE void widen(Ring<STAGES> stage, Part part) const {
    constexpr int ROWS_AT_ONCE = 128 / 8, PASSES = BLOCK_N / ROWS_AT_ONCE;
    // A vector fills two chunks. Those of the second panel are stored in reverse, so that the lanes use different
    // banks.
    const bool reverse = RowVector::column() >= 64;
    const int row = threadIdx.x % 128 / 8;
    const u32 from = sm.at(stage.slot, part) + RowVector::place(row);
    const u32 to = sm.at(stage.slot, part) + swizzled(BLOCK_N, row, RowVector::column() / 8 + reverse);
    const auto store = [&](u32 at, int a, int b) {
      store_shared(at, {int(fp8_to_elements(a, false)), int(fp8_to_elements(a, true)), int(fp8_to_elements(b, false)),
                        int(fp8_to_elements(b, true))});
    };
    sm.copied(stage.slot, part).wait(stage.parity);
#pragma unroll 1
    for (int step = 0; 2 * step < part.panels(); ++step) {
      const auto offset = [&](int pass) { return step * 2 * PANEL_BYTES + pass * ROWS_AT_ONCE * 128; };
      int4 codes[PASSES];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) codes[pass] = load_shared(from + offset(pass));
      __syncwarp();
#pragma unroll
      for (int pass = 0; pass < PASSES && RowVector::exists(part, step); ++pass) {
        const int4 c = codes[pass];
        store(to + offset(pass), reverse ? c.z : c.x, reverse ? c.w : c.y);
        store((to ^ 16) + offset(pass), reverse ? c.x : c.z, reverse ? c.y : c.w);
      }
    }
    fence_async_proxy();
    sm.full(stage.slot, part).arrive();
  }

  FV_INLINE void run(const Split& split) {
    constexpr int FIRST = Part::keys(64 * key_panel_at(0)).index;
#pragma unroll 1
    for (BlockWalk walk(p, split); walk.more(); walk.advance()) {
      const auto stage = ring.take();
#pragma unroll 1
      for (int i = 0; i < Part::COUNT; ++i)
        widen(stage, {i < Part::OF_KEYS ? (FIRST + i) % Part::OF_KEYS : Part::COUNT - 1 - (i - Part::OF_KEYS)});
    }
  }
};

// Copies boxes of keys with TMA, each into both CTAs of a cluster. The CTAs take the panels in turn.
struct BoxLoader {
  // A box cannot cross a page. Each has a lane to start it.
  static constexpr int BOX_ROWS = PAGED ? KEY_STEP : BLOCK_N, BOXES = BLOCK_N / BOX_ROWS;
  static_assert(CLUSTER == 1 || BOXES * ceil_div(Part::MOST_PANELS, CLUSTER) <= 32, "macros");

  const SplitKvParams& p;
  const Shared sm;
  const Part part;
  const TensorMap& map;
  Ring<STAGES> ring;

  FV_INLINE void run(Split& split) {
    const Mapped<BOX_ROWS, 1> source = {map, part.of_values() ? p.v : p.k};
    Tile& t = split.work.tile;
    const int lane = threadIdx.x % 32, row = lane % BOXES * BOX_ROWS, panel = lane / BOXES * CLUSTER + cluster_rank();
    const int head = split.work.kv_head(p);
#pragma unroll 1
    for (BlockWalk walk(p, split); walk.more(); walk.advance()) {
      const KeyPlace key = KeyPlace::of(p, t, walk.key + row);
      const int count = key.present ? min(t.keys - walk.key - row, BOX_ROWS) : 0;
      const Corner corner = source.corner({int(key.row), count, head, int(key.batch)}).pinned();
      if (SPLITS_KEYS && panel < part.panels()) source.prefetch_panel(corner, part.column() / 64 + panel);
      const auto stage = ring.take();
      const Barrier full = sm.full(stage.slot, part);
      sm.empty(stage.slot, part).wait(stage.parity ^ 1);
      if (elect_one()) full.arrive_expecting(part.panels() * PANEL_BYTES);
      if (panel < part.panels()) {
        source.template multicast<CLUSTER>(sm.at(stage.slot, part) + panel * PANEL_BYTES + row * 128, corner,
                                           part.column() / 64 + panel, full);
      }
      __syncwarp();
    }
  }

  // A CTA must outlive the other's last arrival at its barriers.
  FV_INLINE void finish() {
    for (int i = 0; i < STAGES; ++i) {
      const auto stage = ring.take();
      sm.empty(stage.slot, part).wait(stage.parity ^ 1);
    }
  }
};
