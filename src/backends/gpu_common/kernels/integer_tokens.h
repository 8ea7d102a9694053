// Writes keys and values to int8 or int4 caches. A task is one head, and a lane encodes one group of its columns.
//
// Macros, beside those of head_units.h:
//   KEY_FORMAT, VALUE_FORMAT  of the first and the second stream
#include "slots.h"
// After slots.h, since it needs the dialect.
#include "problem/integer_codes.h"

// Columns past the head's, and all those of an absent token, read as zeros.
FV_INLINE RotatedGroup load_group(FV_PARAMS(Stream) stream, const FV_DEVICE uchar* head, int group, bool present) {
  const int64_t stride = WIDTH == 1 ? stream.from.column_stride : int64_t(kSize);
  float x[kGroupColumns];
  FV_UNROLL
  for (int i = 0; i < kGroupColumns; i += WIDTH) {
    const int column = group * kGroupColumns + i;
    Raw raw = {};
    if (present && column < stream.dim) raw = load_raw<kVectorBytes>(head + column * stride);
    read_numbers<ELEMENT, WIDTH>(x + i, raw);
  }
  return rotate_group(x);
}

// The lanes of a section are neighbours. Every lane of the SIMD group must come here.
FV_INLINE uint32_t section_scale(FV_PARAMS(TokenParams) p, uint32_t scale) {
  FV_UNROLL
  for (int bit = 1; bit < kSectionGroups; bit *= 2) {
    const uint32_t other = bits_of(swap_lanes(float_of(scale), bit));
    if (bit < 1 << p.lane_shift && other > scale) scale = other;
  }
  return scale;
}

template <int FORMAT>
FV_INLINE void store_group(FV_DEVICE uchar* row, int groups, int group, GroupCodes codes) {
  FV_DEVICE uint32_t* words = reinterpret_cast<FV_DEVICE uint32_t*>(row + codes_at(FORMAT, group));
  FV_UNROLL
  for (int i = 0; i < group_code_bytes(FORMAT) / 4; ++i) words[i] = codes.words[i];
  FV_DEVICE uint32_t* scale = reinterpret_cast<FV_DEVICE uint32_t*>(row + scale_at(FORMAT, groups, group));
  if (FORMAT == kInt4Rows || group % kSectionGroups == 0) scale[0] = codes.scale;
  if (FORMAT == kInt8Rows && group % kSectionGroups == kSectionGroups - 1) scale[1] = 0;
}

// Its arguments are those of rewrite_tokens, for two streams.
FV_KERNEL void encode_tokens(FV_KERNEL_PARAMS(TokenParams) p FV_AT(0), FV_FAULT fault FV_AT(1),
                             const FV_DEVICE uchar* cosines FV_AT(2), const FV_DEVICE uchar* sines FV_AT(3),
                             const FV_DEVICE uchar* positions FV_AT(4), const FV_DEVICE uchar* slots FV_AT(5),
                             const FV_DEVICE uchar* from0 FV_AT(6), FV_DEVICE uchar* to0 FV_AT(7),
                             const FV_DEVICE uchar* weight0 FV_AT(8), const FV_DEVICE uchar* scales0 FV_AT(9),
                             const FV_DEVICE uchar* from1 FV_AT(10), FV_DEVICE uchar* to1 FV_AT(11),
                             const FV_DEVICE uchar* weight1 FV_AT(12),
                             const FV_DEVICE uchar* scales1 FV_AT(13) FV_PLACE) {
  const LaneWork lane = work_of_lane(p, FV_GROUP, FV_INDEX);
  FV_PARAMS(Stream) stream = p.streams[lane.stream];
  const int format = lane.stream == 0 ? KEY_FORMAT : VALUE_FORMAT, groups = count_groups(stream.dim);

  // Lanes past the last token do not return, since every lane must take part in the shuffles.
  const bool present = lane.token < p.tokens;
  const uint32_t token = present ? lane.token : 0;
  const int slot = present ? find_slot(p, slots, token, lane, fault) : -1;
  const bool stores = slot >= 0 && find_position(p, positions, token, lane, fault, /*reports=*/false) >= 0;
  const FV_DEVICE uchar* head = (lane.stream == 0 ? from0 : from1) + token_offset(p, stream.from, token) +
                                lane.first_head * stream.from.head_stride;
  FV_DEVICE uchar* row = (lane.stream == 0 ? to0 : to1) + slot_offset(p, stream.to, max(slot, 0)) +
                         lane.first_head * stream.to.head_stride;

  FV_ROLLED
  for (int round = 0; round < p.rounds; ++round) {
    const int group = lane.unit + round * kSimdLanes;
    const RotatedGroup rotated = load_group(stream, head, group, present);
    if (format == kInt8Rows) {
      const GroupCodes codes = encode_int8(rotated, section_scale(p, int8_scale(rotated)));
      if (stores && group < groups) store_group<kInt8Rows>(row, groups, group, codes);
    } else if (stores && group < groups) {
      store_group<kInt4Rows>(row, groups, group, encode_int4(rotated));
    }
  }
}
