// The work tiles of a backward pass, and the order in which one walks the streamed rows.
//
// Macros, beside those of block_mask.cuh:
//   BY_KEYS      whether this is the pass over keys; see PassParams
//   ALL_KEYS     whether its tiles have room for all of a sequence's keys; 0 if absent
//   HEADS_APART  see PassParams; 0 if absent
//   OWN_ROWS     in a tile
//   BLOCK_N      streamed rows in a block
#pragma once

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/kernels/block_mask.cuh"
#include "backends/cuda/common/kernels/carry.cuh"
#include "backends/cuda/common/kernels/tile.cuh"

#ifndef ALL_KEYS
#define ALL_KEYS 0
#endif
#ifndef HEADS_APART
#define HEADS_APART 0
#endif

// A tile of own rows, and the streamed rows that one CTA takes for it. An index counts within the sequence, and a row
// within the tensor.
struct alignas(16) WorkTile {
  int batch, head, first_row;
  int stored;  // own rows that get a result

  int live;      // the first so many of them have scores; the rest get zeros
  int index;     // of the first own row
  int position;  // the streamed row on its diagonal, counted from the first streamed row
  int row_tile;  // of the first query, own or streamed, within its head

  int streamed_row, streamed_index, streamed;  // the first streamed row, its index, and their number
  int split;

  int first_step, steps;  // a step is one block of one query head
  int bad;                // an index was out of range: there are no steps, and the results are NaN
  int first_word;         // of the block mask, for query head 0; see BlockWord

  FV_INLINE int blocks() const { return u32(streamed + BLOCK_N - 1) / BLOCK_N; }
};

// The head of a work tile's own rows and results.
FV_INLINE int own_head(const PassParams& p, const WorkTile& work) {
  return HEADS_APART ? u32(work.head) / p.heads_apart : work.head;
}

FV_INLINE WorkTile query_work_tile(const PassParams& p, const Tile& t) {
  const int rows = min(t.rows - t.row, OWN_ROWS), row_tile = t.first_row_tile + t.batch * p.row_tiles.per_batch_row;
  WorkTile work = {t.batch,
                   t.head_group,
                   t.first_q + t.row,
                   rows,
                   rows,
                   t.row,
                   t.row + t.offset - t.first_key,
                   row_tile + t.row / kMmaRows,
                   t.first_k + t.first_key,
                   t.first_key,
                   t.keys};
  work.bad = t.bad;
  if (BLOCK_MASK) work.first_word = 2 * first_entry(p.block_mask, p.view, t.batch, 0, t.place);
  return work;
}

// The first tiles of a head come first, as under a causal mask they are the longest.
FV_INLINE WorkTile key_work_tile(const PassParams& pass, TileIndex at) {
  const AttentionParams& p = pass.view;
  const int batch = at.batch_head / p.head_groups;
  // In the transposed view, a PackedTile's queries are keys.
  const PackedTile t =
      p.packed_tiles ? p.packed_tiles[at.rank] : PackedTile{batch, int(at.rank * OWN_ROWS),
                                                            0,     p.seq_q,
                                                            0,     p.seq_k,
                                                            false, int(batch * pass.row_tiles.per_batch_row)};
  const int keys = t.queries, queries = t.keys;
  int key_start = 0, key_end = keys, offset = p.q_offset + (p.bottom_right ? keys - queries : 0);
  const bool bad = t.bad | !take_indices(key_start, key_end, offset, p, t.batch, keys);

  // A tile starts at key_start, so that no key before the range is ever loaded. That may take one tile more.
  const int row = t.row + key_start - ceil_div(key_start, OWN_ROWS) * OWN_ROWS, first = max(row, 0);
  const int stored = min(row + OWN_ROWS, keys) - first;
  const int live = row < key_start || bad ? 0 : min(stored, key_end - row), position = first - offset;
  const bool stores_dq = ALL_KEYS && row == key_start;  // It then takes even the queries that see nothing.
  const int first_query = stores_dq ? 0 : max(position - p.window_left, 0) / kMmaRows * kMmaRows;
  const int end = stores_dq ? queries : min(queries, position + live + p.window_right);
  WorkTile work = {t.batch,
                   int(at.batch_head % p.head_groups),
                   t.first_q + first,
                   stored,
                   live,
                   first,
                   position - first_query,
                   t.first_row_tile + first_query / kMmaRows,
                   t.first_k + first_query,
                   first_query,
                   live > 0 || stores_dq ? max(end - first_query, 0) : 0};
  work.bad = bad;
  if (BLOCK_MASK) work.first_word = 2 * first_entry(pass.block_mask, p, t.batch, 0, at.rank);
  return work;
}

// The number of a work tile's word of the block mask among them all.
FV_INLINE u32 word_number(const PassParams& p, const WorkTile& work, u32 head, u32 word) {
  return work.first_word + 2 * first_entry(p.block_mask, p.view, 0, head, 0) + word;
}

// Leaves out the streamed rows at either end whose words of the block mask show nothing, in any of the tile's heads.
FV_INLINE void trim_hidden_ends(const PassParams& p, WorkTile& work) {
  const int group = BY_KEYS ? p.view.heads_per_kv : 1, heads = p.block_mask.heads > 1 ? group : 1;
  const int words = ceil_div(work.streamed, BlockWord::COLUMNS);
  int first = words, end = 0;
#pragma unroll 1
  for (int head = 0; head < heads; ++head) {
#pragma unroll 2
    for (int word = 0; word < words; ++word) {
      if (BlockWord::load(p.block_mask, word_number(p, work, work.head * group + head, word)).visible == 0) continue;
      first = min(first, word);
      end = max(end, word + 1);
    }
  }
  first = min(first, end);
  const int skipped = first * BlockWord::COLUMNS;
  work.first_word += first;
  work.streamed = min(work.streamed, end * BlockWord::COLUMNS) - skipped;
  work.streamed_row += skipped;
  work.streamed_index += skipped;
  work.position -= skipped;
  if (BY_KEYS) work.row_tile += skipped / kMmaRows;
}

FV_INLINE WorkTile work_tile_at(const PassParams& p, u32 index, u32 per_head, u32 split) {
  WorkTile work = BY_KEYS ? key_work_tile(p, tile_index_at(index, per_head, p.view.batch_heads, p.view.tail))
                          : query_work_tile(p, tile_at<OWN_ROWS>(p.view, index, per_head, 1));
  if (BLOCK_MASK) trim_hidden_ends(p, work);
  const u32 steps = work.blocks() * (BY_KEYS ? p.view.heads_per_kv : 1);
  const u32 each = (steps + p.splits - 1) / p.splits;
  work.split = split;
  work.first_step = min(split * each, steps);
  work.steps = min(each, steps - work.first_step);
  return work;
}

// Blocks of one query head, given as the streamed rows from `first` up to `end`. With a block mask they lie within
// one of its words, `first` is a visible one, and there may be none.
struct Run {
  int head, streamed_head, first, end;
  BlockWord blocks;
  u32 word;  // the number of `blocks`
};

// Tensor cores truncate their sums (see carry.cuh), so a walk pauses after each segment to set its accumulators aside.
constexpr int SEGMENT_STEPS = SEGMENT_KEYS / BLOCK_N;

struct Walk {
  int step, end;

  FV_INLINE explicit Walk(const WorkTile& work) : step(work.first_step), end(step + work.steps) {}
  FV_INLINE bool goes_on() const { return step < end; }
  FV_INLINE bool pauses() const { return u32(step) % SEGMENT_STEPS == 0; }

  FV_INLINE Run take(const PassParams& p, const WorkTile& work) {
    const u32 blocks = work.blocks(), within = BY_KEYS ? u32(step) / blocks : 0, block = step - within * blocks;
    int count = min(min(end - step, blocks - block), SEGMENT_STEPS - u32(step) % SEGMENT_STEPS);
    if (BLOCK_MASK) count = min(count, BlockWord::BLOCKS - block % BlockWord::BLOCKS);
    const int head = BY_KEYS ? work.head * p.view.heads_per_kv + within : work.head;
    const u32 number = word_number(p, work, head, block / BlockWord::BLOCKS);
    const BlockWord word = BlockWord::load(p.block_mask, number);
    step += count;
    return {head,
            BY_KEYS ? head : int(u32(head) / p.view.heads_per_kv),
            word.from(block * BLOCK_N),
            int(block + count) * BLOCK_N,
            word,
            number};
  }
};
