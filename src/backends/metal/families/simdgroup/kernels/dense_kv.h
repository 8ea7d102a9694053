// Fetching blocks of keys and values from dense or packed tensors. paged_kv.h and integer_kv.h do the same for paged
// caches.
#pragma once

#include "key_lists.h"
#include "tiles.h"

#define FV_SOURCE_PARAMS
#define FV_SOURCE_ARGUMENTS k, v

typedef Element Stored;  // the elements of k and v in memory
typedef FetchedPairs<KeyWidth> FetchedKeys;
typedef FetchedRows<ValueWidth> FetchedValues;

// Where the next block starts, or with chosen keys where the sequence does.
struct KvSource {
  const device Stored* k;
  const device Stored* v;
};

FV_INLINE KvSource source_of(constant AttentionParams& p, WorkTile tile, Range keys, const device Stored* k,
                             const device Stored* v) {
  if (kChoosesKeys) keys.first = 0;
  return KvSource{k + first_key_offset(p, p.k, tile, keys), v + first_key_offset(p, p.v, tile, keys)};
}

// Every lane of the SIMD group must come here.
FV_INLINE ElementQuad fetch(const device Element* start, constant Array& a, uint row, BlockKeys keys, uint quad,
                            int dim) {
  if (!kChoosesKeys) return fetch(start, a, row, keys.end - keys.first, quad, dim);
  const int key = simd_shuffle(keys.own.key, ushort(row % kLanes));
  if (row >= BLOCK_ROWS || key < 0) return ElementQuad(Element(0.0f));
  return load_quad(start + long(key) * BlockOffset(a.row_stride), a.column_stride, int(4 * quad), dim);
}

// Each block's keys are fetched once, and then its values.
FV_INLINE void fetch_keys(thread FetchedKeys& to, thread KvSource& source, constant AttentionParams& p, BlockKeys keys,
                          ThreadId tid) {
  fetch_block(to, source.k, p.k, keys, tid);
  if (!kChoosesKeys) source.k += BLOCK_ROWS * p.k.row_stride;
}

template <typename Fetched>
FV_INLINE void fetch_values(thread Fetched& to, thread KvSource& source, constant AttentionParams& p, BlockKeys keys,
                            ThreadId tid) {
  fetch_block(to, source.v, p.v, keys, tid);
  if (!kChoosesKeys) source.v += BLOCK_ROWS * p.v.row_stride;
}

FV_INLINE void skip_keys(thread KvSource& source, constant AttentionParams& p, int keys) {
  source.k += keys * p.k.row_stride;
  source.v += keys * p.v.row_stride;
}

FV_INLINE void store_values(RowMajorBlock<ValueWidth> to, const thread FetchedValues& from, ThreadId tid) {
  store_block(to, from, tid);
}

// Before keys serve as values. Only a paged cache can have bad ones.
FV_INLINE void clear_bad_keys(thread FetchedKeys&, KvSource, ThreadId) {}

// What an fp8 or integer cache leaves to be done after the products.
FV_INLINE void dequantize_scores(thread ScoreTile&, KvSource) {}
FV_INLINE void dequantize_output(thread Accumulator<ValueWidth>&, KvSource, ThreadId) {}
