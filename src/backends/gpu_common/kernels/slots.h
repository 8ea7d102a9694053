// Finding where in a paged cache a token goes.
#pragma once

#include "head_units.h"

// The token's slot, or -1 for none, or -2 if it is out of range, which one lane then reports.
FV_INLINE int find_slot(FV_PARAMS(TokenParams) p, const FV_DEVICE uchar* slots, uint32_t token, LaneWork lane,
                        FV_FAULT fault) {
  if (token >= p.slot_count) return -1;
  const int64_t slot = read_index(slots + p.slots.origin + int64_t(token) * p.slots.column_stride, p.slots.dtype);
  if (slot < int64_t(p.slot_limit)) return slot < 0 ? -1 : int(slot);
  if (lane.task == 0 && lane.unit == 0) report_fault(fault, p.fault_tag, kSlotMapping, token, slot);
  return -2;
}

FV_INLINE int64_t slot_offset(FV_PARAMS(TokenParams) p, FV_PARAMS(View) cache, uint32_t slot) {
  return cache.origin + int64_t(slot / p.page) * cache.token_strides[0] +
         int64_t(slot % p.page) * cache.token_strides[1];
}
