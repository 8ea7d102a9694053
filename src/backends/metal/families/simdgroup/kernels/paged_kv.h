// Fetching blocks of keys and values from a paged cache. dense_kv.h describes the interface.
//
// Macros:
//   FP8_MANTISSA              the mantissa bits of an fp8 cache, or 0 for any other
//   KEY_ORDER, VALUE_ORDER    a LoadOrder
//   KEY_GROUP                 the columns in a group of the split layout (vLLM's x), or 0
#pragma once

#include "faults.h"
#include "tiles.h"
#include "work_tile.h"
// After faults.h, since it needs the dialect.
#include "problem/fp8.h"

#define FV_SOURCE_PARAMS \
  const device int *table, const device uchar *key_scales, const device uchar *value_scales, device Fault *fault,
#define FV_SOURCE_ARGUMENTS k, v, table, key_scales, value_scales, fault

static_assert(BLOCK_ROWS <= kLanes, "a lane looks up one key of a block");

#if FP8_MANTISSA == 0
typedef Element Stored;

FV_INLINE ElementQuad load_aligned(const device Stored* at) { return *reinterpret_cast<const device ElementQuad*>(at); }
FV_INLINE Element load_one(const device Stored* at) { return *at; }
#else
typedef uchar Stored;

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

// Where a key starts in a cache's buffer, in elements, or else kNoKey or kBadPage.
typedef long SlotOffset;
enum : int32_t { kNoKey = -1, kBadPage = -2 };

// 64-bit multiplications are slow, so each lane does one for each cache and block, to find its page. Offsets within the
// page take 32 bits, unless the order is kByElement, which the plan chooses if they do not fit.
template <int ORDER>
struct InPage {
  typedef int Offset;
};
template <>
struct InPage<kByElement> {
  typedef long Offset;
};

struct KvSource {
  const device Stored* k;
  const device Stored* v;
  long key_head, value_head;  // their offsets in page 0
  const device int* table;
  device Fault* fault;
  float key_scale, value_scale;
  int batch;
  SlotOffset key, value;  // lane i holds those of the block's key i
};

// A bad scale reads as NaN.
FV_INLINE float scale_of(constant Paging& paging, int argument, const device uchar* scales, uint head,
                         device Fault* fault) {
  constant CacheForm& cache = argument == kKScale ? paging.k : paging.v;
  if (FP8_MANTISSA == 0 || !present(cache.scales)) return cache.scale;
  const float scale = load_per_head(scales, cache.scales, 0, head);
  return check_scale(fault, paging.fault_tag, argument, head, scale) ? scale : as_type<float>(kNanBits);
}

FV_INLINE KvSource source_of(constant AttentionParams& p, WorkTile tile, Range, const device Stored* k,
                             const device Stored* v, const device int* table, const device uchar* key_scales,
                             const device uchar* value_scales, device Fault* fault) {
  const uint head = tile.head_group * p.pack / p.heads_per_kv;
  return KvSource{k,
                  v,
                  offset_of(p.k, 0, 0, head),
                  offset_of(p.v, 0, 0, head),
                  table,
                  fault,
                  scale_of(p.paging, kKScale, key_scales, head, fault),
                  scale_of(p.paging, kVScale, value_scales, head, fault),
                  tile.sequence.batch,
                  kNoKey,
                  kNoKey};
}

template <int ORDER>
FV_INLINE SlotOffset slot_offset(constant Array& a, long head, int page, uint slot) {
  typedef typename InPage<ORDER>::Offset Offset;
  return page < 0 ? SlotOffset(page) : head + page * a.batch_stride + int(slot) * Offset(a.row_stride);
}

// Finds where each key of a block lies. The first lane in each page reads the block table for the others.
FV_INLINE void look_up(thread KvSource& source, constant AttentionParams& p, Range keys, ThreadId tid) {
  constant Paging& paging = p.paging;
  const uint key = uint(keys.first) + tid.lane, column = key / paging.page_size, slot = key - column * paging.page_size;
  const uint leader = tid.lane - min(slot, tid.lane);
  const bool exists = int(tid.lane) < min(keys.end - keys.first, BLOCK_ROWS);
  int found = kNoKey;
  if (exists && tid.lane == leader) {
    const long page = load_index(source.table, paging.table, source.batch, column);
    found = page >= 0 && page < paging.pages ? int(page) : kBadPage;
    if (found == kBadPage) report_fault(source.fault, paging.fault_tag, kBlockTable, uint(source.batch), page);
  }
  found = simd_shuffle(found, ushort(leader));
  if (!exists) found = kNoKey;
  source.key = slot_offset<KEY_ORDER>(p.k, source.key_head, found, slot);
  source.value = slot_offset<VALUE_ORDER>(p.v, source.value_head, found, slot);
}

// The offset of a block's row, from the lane that looked it up. Every lane of the SIMD group must come here.
FV_INLINE SlotOffset shuffle_offset(SlotOffset own, uint row) {
  const ushort lane = ushort(row % kLanes);
  const uint low = simd_shuffle(uint(own), lane), high = simd_shuffle(uint(ulong(own) >> 32), lane);
  return row < BLOCK_ROWS ? SlotOffset((ulong(high) << 32) | ulong(low)) : SlotOffset(kNoKey);
}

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
FV_INLINE void fetch_keys(thread FetchedPairs<KeyWidth>& to, thread KvSource& source, constant AttentionParams& p,
                          Range keys, ThreadId tid) {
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
FV_INLINE void clear_bad_keys(thread FetchedPairs<KeyWidth>& keys, KvSource source, ThreadId tid) {
  if (!simd_any(source.key == kBadPage)) return;
  FV_UNROLL
  for (int i = 0; i < 2 * KeyWidth::kPairFetches; ++i) {
    if (key_slot(source, i, tid) == kBadPage) keys.quads[i] = ElementQuad(Element(0.0f));
  }
}

// In the order kByColumn, a quad is one column of four keys.
FV_CONSTANT uint kColumnQuads = BLOCK_ROWS / 4;

FV_INLINE void fetch_values(thread FetchedRows<ValueWidth>& to, thread KvSource& source, constant AttentionParams& p,
                            Range keys, ThreadId tid) {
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

// Each block is looked up on its own, so there is nothing to move.
FV_INLINE void skip_keys(thread KvSource&, constant AttentionParams&, int) {}

FV_INLINE void store_values(RowMajorBlock<ValueWidth> to, const thread FetchedRows<ValueWidth>& from, ThreadId tid) {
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

FV_INLINE void dequantize_output(thread Accumulator<ValueWidth>& o, KvSource source) {
  if (FP8_MANTISSA == 0) return;
  FV_UNROLL
  for (int slab = 0; slab < VALUE_SLABS; ++slab) o.slabs[slab] *= source.value_scale;
}
