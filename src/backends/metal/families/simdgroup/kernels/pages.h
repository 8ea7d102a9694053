// Finding the keys of a block in a paged cache, for paged_kv.h and integer_kv.h.
//
// Macros:
//   FP8_MANTISSA            the mantissa bits of an fp8 cache, or 0 for any other
//   KEY_ORDER, VALUE_ORDER  a LoadOrder
#pragma once

#include "faults.h"
#include "key_lists.h"
#include "tiles.h"

#define FV_SOURCE_PARAMS \
  const device int *table, const device uchar *key_scales, const device uchar *value_scales, device Fault *fault,
#define FV_SOURCE_ARGUMENTS k, v, table, key_scales, value_scales, fault

static_assert(BLOCK_ROWS <= kLanes, "a lane looks up one key of a block");

#if FP8_MANTISSA == 0 && !defined(KEY_FORMAT)
typedef Element Stored;
#else
typedef uchar Stored;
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
FV_INLINE float scale_of(constant AttentionParams& p, int argument, const device uchar* scales, uint head,
                         device Fault* fault) {
  constant CacheForm& cache = argument == kKScale ? p.paging.k : p.paging.v;
  if (FP8_MANTISSA == 0 || !present(cache.scales)) return cache.scale;
  const float scale = load_per_head(scales, cache.scales, 0, head);
  return check_scale(fault, p.fault_tag, argument, head, scale) ? scale : as_type<float>(kNanBits);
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
                  scale_of(p, kKScale, key_scales, head, fault),
                  scale_of(p, kVScale, value_scales, head, fault),
                  tile.sequence.batch,
                  kNoKey,
                  kNoKey};
}

template <int ORDER>
FV_INLINE SlotOffset slot_offset(constant Array& a, long head, int page, uint slot) {
  typedef typename InPage<ORDER>::Offset Offset;
  return page < 0 ? SlotOffset(page) : head + page * a.batch_stride + int(slot) * Offset(a.row_stride);
}

// Finds where each key of a block lies. Among neighbours, the first lane in each page reads the block table for the
// others.
FV_INLINE void look_up(thread KvSource& source, constant AttentionParams& p, BlockKeys keys, ThreadId tid) {
  constant Paging& paging = p.paging;
  const uint key = kChoosesKeys ? uint(max(keys.own.key, 0)) : uint(keys.first) + tid.lane;
  const uint column = key / paging.page_size, slot = key - column * paging.page_size;
  const uint leader = kChoosesKeys ? tid.lane : tid.lane - min(slot, tid.lane);
  const bool exists = kChoosesKeys ? keys.own.key >= 0 : int(tid.lane) < min(keys.end - keys.first, BLOCK_ROWS);
  int found = kNoKey;
  if (exists && tid.lane == leader) {
    const long page = load_index(source.table, paging.table, source.batch, column);
    found = page >= 0 && page < paging.pages ? int(page) : kBadPage;
    if (found == kBadPage) report_fault(source.fault, p.fault_tag, kBlockTable, uint(source.batch), page);
  }
  if (!kChoosesKeys) found = simd_shuffle(found, ushort(leader));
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

// Each block is looked up on its own, so there is nothing to move.
FV_INLINE void skip_keys(thread KvSource&, constant AttentionParams&, int) {}
