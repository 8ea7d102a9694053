// Fetching blocks of keys and values from a paged cache of floating numbers. dense_kv.h describes the interface.
//
// Macros, beside those of pages.h:
//   KEY_GROUP  the columns in a group of the split layout (vLLM's x), or 0
#pragma once

#include "pages.h"
// After pages.h, since it needs the dialect.
#include "problem/fp8.h"

typedef FetchedPairs<KeyWidth> FetchedKeys;
typedef FetchedRows<ValueWidth> FetchedValues;

#if FP8_MANTISSA == 0
FV_INLINE ElementQuad load_aligned(const device Stored* at) { return *reinterpret_cast<const device ElementQuad*>(at); }
FV_INLINE Element load_one(const device Stored* at) { return *at; }
#else
// Every fp8 number is exact in every element type.
FV_INLINE ElementQuad widen_codes(uint codes) {
  const uint even = fp8_as_halves<FP8_MANTISSA>(codes << 8), odd = fp8_as_halves<FP8_MANTISSA>(codes);
  const float4 x = float4(widen_half(even), widen_half(odd), widen_half(even >> 16), widen_half(odd >> 16));
  return ElementQuad(FP8_MANTISSA == 3 ? x * float(kE4m3Factor) : x);
}

FV_INLINE ElementQuad load_aligned(const device Stored* at) {
  return widen_codes(*reinterpret_cast<const device uint*>(at));
}
FV_INLINE Element load_one(const device Stored* at) { return widen_codes(uint(*at))[0]; }
#endif

template <int ORDER, int GROUP>
FV_INLINE long column_offset(constant Array& a, long group_stride, int column) {
  typedef typename InPage<ORDER>::Offset Offset;
  const Offset stride = ORDER == kByRow ? Offset(1) : Offset(a.column_stride);
  const int group = GROUP == 0 ? 0 : column / max(GROUP, 1);
  return group * Offset(group_stride) + (column - group * GROUP) * stride;
}

template <int ORDER, int GROUP>
FV_INLINE ElementQuad load_cached(const device Stored* cache, constant Array& a, long group_stride, SlotOffset slot,
                                  int column, int columns) {
  ElementQuad quad = ElementQuad(Element(0.0f));
  if (slot < 0 || column >= columns) return quad;
  if (ORDER == kByRow) return load_aligned(cache + slot + column_offset<ORDER, GROUP>(a, group_stride, column));
  FV_UNROLL
  for (int i = 0; i < 4; ++i) {
    if (column + i < columns)
      quad[i] = load_one(cache + slot + column_offset<ORDER, GROUP>(a, group_stride, column + i));
  }
  return quad;
}

// The slot of a thread's quad `i` of a block of keys.
FV_INLINE SlotOffset key_slot(KvSource source, int i, ThreadId tid) {
  return shuffle_offset(source.key, (i / 2 * kThreads + tid.index) / KeyWidth::kQuads * 2 + i % 2);
}

// A key in a page that is out of range reads as NaN, and so spoils just the rows that see it.
FV_INLINE void fetch_keys(thread FetchedKeys& to, thread KvSource& source, constant AttentionParams& p, BlockKeys keys,
                          ThreadId tid) {
  look_up(source, p, keys, tid);
  FV_UNROLL
  for (int i = 0; i < 2 * KeyWidth::kPairFetches; ++i) {
    const uint n = i / 2 * kThreads + tid.index;
    const SlotOffset slot = key_slot(source, i, tid);
    to.quads[i] = load_cached<KEY_ORDER, KEY_GROUP>(source.k, p.k, p.paging.k.group_stride, slot,
                                                    int(n % KeyWidth::kQuads * 4), HEAD_DIM);
    if (slot == kBadPage) to.quads[i] = ElementQuad(Element(as_type<float>(kNanBits)));
  }
}

// Its value reads as zero, since a NaN there would reach the other rows too.
FV_INLINE void clear_bad_keys(thread FetchedKeys& keys, KvSource source, ThreadId tid) {
  if (!simd_any(source.key == kBadPage)) return;
  FV_UNROLL
  for (int i = 0; i < 2 * KeyWidth::kPairFetches; ++i) {
    if (key_slot(source, i, tid) == kBadPage) keys.quads[i] = ElementQuad(Element(0.0f));
  }
}

// In the order kByColumn, a quad is one column of four keys.
FV_CONSTANT uint kColumnQuads = BLOCK_ROWS / 4;

FV_INLINE void fetch_values(thread FetchedValues& to, thread KvSource& source, constant AttentionParams& p,
                            BlockKeys keys, ThreadId tid) {
  FV_UNROLL
  for (int i = 0; i < ValueWidth::kRowFetches; ++i) {
    const uint n = i * kThreads + tid.index;
    if (VALUE_ORDER != kByColumn) {
      const SlotOffset slot = shuffle_offset(source.value, n / ValueWidth::kQuads);
      to.quads[i] = load_cached<VALUE_ORDER, 0>(source.v, p.v, 0, slot, int(n % ValueWidth::kQuads * 4), HEAD_DIM_V);
      continue;
    }
    const int row = int(n % kColumnQuads * 4), column = int(n / kColumnQuads);
    const SlotOffset slot = shuffle_offset(source.value, uint(row));
    to.quads[i] = ElementQuad(Element(0.0f));
    if (slot >= 0 && column < HEAD_DIM_V)
      to.quads[i] = load_aligned(source.v + slot + column_offset<kByColumn, 0>(p.v, 0, column));
    FV_UNROLL
    for (int j = 1; j < 4; ++j) {
      if (keys.first + row + j >= keys.end) to.quads[i][j] = Element(0.0f);
    }
  }
}

FV_INLINE void store_values(RowMajorBlock<ValueWidth> to, const thread FetchedValues& from, ThreadId tid) {
  if (VALUE_ORDER != kByColumn) return store_block(to, from, tid);
  threadgroup Operand* elements = reinterpret_cast<threadgroup Operand*>(to.quads);
  FV_UNROLL
  for (int i = 0; i < 4 * ValueWidth::kRowFetches; ++i) {
    const uint n = i / 4 * kThreads + tid.index, row = n % kColumnQuads * 4 + i % 4, column = n / kColumnQuads;
    if (column < 4 * ValueWidth::kQuads)
      elements[4 * ValueWidth::kPitch * row + column] = Quad(from.quads[i / 4])[i % 4];
  }
}

FV_INLINE void dequantize_scores(thread ScoreTile& s, KvSource source) {
  if (FP8_MANTISSA != 0) multiply(s, source.key_scale);
}

FV_INLINE void dequantize_output(thread Accumulator<ValueWidth>& o, KvSource source, ThreadId) {
  if (FP8_MANTISSA == 0) return;
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) o.slabs[slab] *= source.value_scale;
}
