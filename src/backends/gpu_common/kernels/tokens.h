// Cache writes, rotary embeddings and QK-norm, alone or fused. TokenProblem defines the work.
//
// A lane keeps its unit's angles and weights while it goes through several heads, and has the loads of a few heads in
// flight at once.
//
// Macros, beside those of head_units.h:
//   NORM          whether any stream has a weight
//   FP8_MANTISSA  the mantissa bits of an fp8 cache, or 0 for any other
#include "slots.h"
// After slots.h, since it needs the dialect.
#include "problem/fp8.h"

FV_CONSTANT int kStoredSize = FP8_MANTISSA == 0 ? kSize : 1;

FV_INLINE Raw encoded(Raw raw, float scale) {
  if (FP8_MANTISSA == 0) return raw;
  Raw codes = {};
  FV_UNROLL
  for (int i = 0; i < WIDTH; ++i) {
    const float x = quotient(number_of<ELEMENT>(raw, i), scale);
    codes.words[i / 4] |= (FP8_MANTISSA == 2 ? encode_fp8<2>(x) : encode_fp8<3>(x)) << (i % 4 * 8);
  }
  return codes;
}

FV_INLINE int64_t column_offset(FV_PARAMS(Stream) stream, uint32_t column) {
  const uint32_t group = column / uint32_t(stream.group);
  return int64_t(group) * stream.group_stride +
         int64_t(column - group * uint32_t(stream.group)) * stream.to.column_stride;
}

// Stores a vector from `at` on. It never straddles two of the split layout's groups of columns.
FV_INLINE void store_in_cache(FV_DEVICE uchar* at, FV_PARAMS(View) cache, Raw raw) {
  if (cache.vectorized != 0) return store_raw<WIDTH * kStoredSize>(at, raw);
  FV_UNROLL
  for (int i = 0; i < WIDTH; ++i)
    store_raw<kStoredSize>(at + i * cache.column_stride, Raw{{element_of<kStoredSize>(raw, i)}});
}

FV_INLINE float scale_of(FV_PARAMS(Stream) stream, const FV_DEVICE uchar* scales, int head) {
  FV_PARAMS(View) view = stream.scales;
  float scale = stream.scale;
  if (view.dtype != kAbsent)
    read_fetched<1>(&scale, fetch_numbers<1>(scales + view.origin + head * view.column_stride, view.dtype), view.dtype);
  return scale;
}

struct Heads {
  RawUnit at[kHeadsAtOnce];
};

// Heads from `end` on read as zeros.
FV_INLINE Heads load_heads(FV_PARAMS(Stream) stream, const FV_DEVICE uchar* from, Unit unit, int first, int end) {
  Heads heads;
  FV_UNROLL
  for (int h = 0; h < kHeadsAtOnce; ++h)
    heads.at[h] =
        load_unit(first + h < end, from + (first + h) * stream.from.head_stride, stream.from, unit, stream.dim);
  return heads;
}

FV_KERNEL void rewrite_tokens(FV_KERNEL_PARAMS(TokenParams) p FV_AT(0), FV_FAULT fault FV_AT(1),
                              const FV_DEVICE uchar* cosines FV_AT(2), const FV_DEVICE uchar* sines FV_AT(3),
                              const FV_DEVICE uchar* positions FV_AT(4), const FV_DEVICE uchar* slots FV_AT(5),
                              const FV_DEVICE uchar* from0 FV_AT(6), FV_DEVICE uchar* to0 FV_AT(7),
                              const FV_DEVICE uchar* weight0 FV_AT(8), const FV_DEVICE uchar* scales0 FV_AT(9),
                              const FV_DEVICE uchar* from1 FV_AT(10), FV_DEVICE uchar* to1 FV_AT(11),
                              const FV_DEVICE uchar* weight1 FV_AT(12), const FV_DEVICE uchar* scales1 FV_AT(13),
                              const FV_DEVICE uchar* from2 FV_AT(14), FV_DEVICE uchar* to2 FV_AT(15),
                              const FV_DEVICE uchar* weight2 FV_AT(16),
                              const FV_DEVICE uchar* scales2 FV_AT(17) FV_PLACE) {
  const LaneWork lane = work_of_lane(p, FV_GROUP, FV_INDEX);
  FV_PARAMS(Stream) stream = p.streams[lane.stream];
  const FV_DEVICE uchar* from = lane.stream == 0 ? from0 : lane.stream == 1 ? from1 : from2;
  FV_DEVICE uchar* to = lane.stream == 0 ? to0 : lane.stream == 1 ? to1 : to2;
  const FV_DEVICE uchar* weight = lane.stream == 0 ? weight0 : lane.stream == 1 ? weight1 : weight2;
  const FV_DEVICE uchar* scales = lane.stream == 0 ? scales0 : lane.stream == 1 ? scales1 : scales2;

  // Lanes past the last token do not return, since every lane must take part in the shuffles.
  const bool present = lane.token < p.tokens;
  const uint32_t token = present ? lane.token : 0;
  const int end_head = present ? lane.end_head : 0;
  const bool cached = stream.cached != 0, normed = NORM != 0 && stream.weight.dtype != kAbsent,
             rotates = ROTATION != kNoRotation && stream.rotates != 0;
  from += token_offset(p, stream.from, token);

  // With several rounds a task has one head, whose norm must be known before any of it is written.
  float earlier_squares = 0.0f;
  FV_ROLLED
  for (int round = 0; normed && p.rounds > 1 && round < p.rounds; ++round) {
    const Unit unit = unit_at(stream, lane.unit + (round << p.lane_shift));
    const FloatUnit x =
        widened(load_unit(present, from + lane.first_head * stream.from.head_stride, stream.from, unit, stream.dim));
    earlier_squares += dot_of(x, x);
  }

  bool met_bad_scale = false;
  for (int round = 0; round < p.rounds; ++round) {
    // Loads that depend on no index are issued first, so that their latencies overlap.
    const Unit unit = unit_at(stream, lane.unit + (round << p.lane_shift));
    Heads heads = load_heads(stream, from, unit, lane.first_head, end_head);
    const RawUnit fetched_weights = NORM != 0 ? fetch_weights(stream, weight, unit) : RawUnit{};
    const int position = ROTATION != kNoRotation && present ? find_position(p, positions, token, lane, fault) : 0;
    const int slot = present ? find_slot(p, slots, token, lane, fault) : -1;
    const Angles angles = load_angles(p, cosines, sines, rotates && present ? position : -1, unit);
    const FloatUnit weights = read_weights(p, stream, fetched_weights);

    const bool bad = position < 0 || slot == -2, stores = present && (!cached || (slot >= 0 && !bad));
    FV_DEVICE uchar* row = to + (cached ? slot_offset(p, stream.to, max(slot, 0)) : token_offset(p, stream.to, token));
    const int64_t offsets[2] = {cached ? column_offset(stream, uint32_t(unit.columns[0])) : 0,
                                cached ? column_offset(stream, uint32_t(unit.columns[1])) : 0};

    for (int first = lane.first_head; first < lane.end_head; first += kHeadsAtOnce) {
      float squares[kHeadsAtOnce] = {};
      if (normed) {
        FV_UNROLL
        for (int h = 0; h < kHeadsAtOnce; ++h) {
          const FloatUnit x = widened(heads.at[h]);
          squares[h] = p.rounds > 1 ? earlier_squares : dot_of(x, x);
        }
        sum_over_head<kHeadsAtOnce>(p, squares);
      }
      FV_UNROLL
      for (int h = 0; h < kHeadsAtOnce; ++h) {
        if (!stores || first + h >= lane.end_head) continue;
        RawUnit vectors = heads.at[h];
        if (rotates) {
          FloatUnit x = widened(vectors);
          const float factor = normed ? inverse_rms(p, stream, squares[h]) : 1.0f;
          FV_UNROLL
          for (int i = 0; NORM != 0 && i < 2 * WIDTH; ++i) x.x[i] = x.x[i] * factor * weights.x[i];
          vectors = rounded(rotated(x, angles));
          if (bad) vectors = rounded(filled(float_of(0x7fc00000u)));
        }
        FV_DEVICE uchar* head = row + (first + h) * stream.to.head_stride;
        if (!cached) {
          store_unit(head, stream.to, unit, stream.dim, vectors);
          continue;
        }
        const float scale = FP8_MANTISSA != 0 ? scale_of(stream, scales, first + h) : 1.0f;
        met_bad_scale = met_bad_scale || !is_scale(scale);
        if (!is_scale(scale)) continue;
        FV_UNROLL
        for (int i = 0; i < 2; ++i) {
          if (unit.columns[i] < stream.dim)
            store_in_cache(head + offsets[i], stream.to, encoded(vectors.raw[i], scale));
        }
      }
      heads = load_heads(stream, from, unit, first + kHeadsAtOnce, end_head);
    }
  }

  // Heads with a bad scale were skipped above. They are reported here, where it costs no registers.
  if (!met_bad_scale || lane.unit != 0) return;
  FV_ROLLED
  for (int head = lane.first_head; head < lane.end_head; ++head)
    check_scale(fault, p.fault_tag, stream.scale_argument, uint32_t(head), scale_of(stream, scales, head));
}
