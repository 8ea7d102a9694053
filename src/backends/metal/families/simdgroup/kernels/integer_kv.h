// Fetching blocks of keys and values from an int8 or int4 cache. dense_kv.h describes the interface, and
// problem/integer_rows.h the rows.
//
// Codes wait in registers as they are, and become operands on their way to threadgroup memory. Two neighbouring lanes
// fetch one group of a pair of rows. Each takes half the codes of both rows and the scale of one, so that no byte is
// loaded twice, and they swap scales.
//
// Macros, beside those of pages.h:
//   KEY_FORMAT, VALUE_FORMAT  kInt8Rows or kInt4Rows
#pragma once

#include "pages.h"
#include "rotation.h"

template <typename W, int FORMAT>
struct FetchedCodes {
  FV_CONSTANT int kGroups = 4 * W::kQuads / kGroupColumns;  // of a padded row
  FV_CONSTANT int kFetches = (BLOCK_ROWS * kGroups + kThreads - 1) / kThreads;

  uint4 even[kFetches], odd[kFetches];  // int4 has two words in each
  uint scales[kFetches];                // see scale_at
};

typedef FetchedCodes<KeyWidth, KEY_FORMAT> FetchedKeys;
typedef FetchedCodes<ValueWidth, VALUE_FORMAT> FetchedValues;

// What a thread has in one of its fetches.
struct HalfGroup {
  uint pair;
  int group, side;  // `side` says which half of the codes, and which row's scale
};

FV_INLINE HalfGroup half_group(int fetch, uint groups, ThreadId tid) {
  const uint n = fetch * kThreads + tid.index;
  return HalfGroup{n / 2 / groups, int(n / 2 % groups), int(n % 2)};
}

template <int FORMAT>
FV_INLINE uint4 load_codes(const device uchar* row, HalfGroup part) {
  const device uchar* at = row + codes_at(FORMAT, part.group) + part.side * group_code_bytes(FORMAT) / 2;
  if (FORMAT == kInt8Rows) return uint4(*reinterpret_cast<const device packed_uint4*>(at));
  return uint4(uint2(*reinterpret_cast<const device packed_uint2*>(at)), 0u, 0u);
}

// int8's scale serves four groups, which therefore load only the half of its word that is not zero.
template <int FORMAT>
FV_INLINE uint load_scale(const device uchar* row, int groups, HalfGroup part) {
  const device uchar* at = row + scale_at(FORMAT, groups, part.group);
  if (FORMAT == kInt8Rows) return uint(reinterpret_cast<const device ushort*>(at)[1]) << 16;
  return *reinterpret_cast<const device uint*>(at);
}

// Padding gets a scale of zero, and a row in a page that is out of range `bad_scale`. `own_slot` is from look_up.
template <typename W, int FORMAT>
FV_INLINE void fetch_codes(thread FetchedCodes<W, FORMAT>& to, const device uchar* cache, SlotOffset own_slot,
                           uint bad_scale, ThreadId tid) {
  typedef FetchedCodes<W, FORMAT> Fetched;
  const int groups = count_groups(W::kDim);
  FV_UNROLL
  for (int i = 0; i < Fetched::kFetches; ++i) {
    const HalfGroup part = half_group(i, Fetched::kGroups, tid);
    const SlotOffset even = shuffle_offset(own_slot, 2 * part.pair), odd = shuffle_offset(own_slot, 2 * part.pair + 1);
    const SlotOffset scaled = part.side == 0 ? even : odd;
    to.even[i] = to.odd[i] = uint4(0u);
    to.scales[i] = scaled == kBadPage ? bad_scale : 0u;
    if (part.group >= groups) continue;
    if (even >= 0) to.even[i] = load_codes<FORMAT>(cache + even, part);
    if (odd >= 0) to.odd[i] = load_codes<FORMAT>(cache + odd, part);
    if (scaled >= 0) to.scales[i] = load_scale<FORMAT>(cache + scaled, groups, part);
  }
}

// Half a group has four quads. In int4 a word's low nibbles are a quad, and its high ones the quad 16 columns on.
template <int FORMAT>
FV_INLINE uint quad_of(HalfGroup part, int n) {
  return uint(8 * part.group + (FORMAT == kInt8Rows ? 4 * part.side + n : 2 * part.side + n / 2 + n % 2 * 4));
}

// Quad n of the four.
template <int FORMAT>
FV_INLINE Quad decode_quad(uint4 codes, HalfGroup part, int n, uint scale_word) {
  const float scale = float_of(scale_word & 0xffff0000u);
  if (FORMAT == kInt8Rows) return Quad(float4(as_type<char4>(codes[n])) * scale);
  // H[4 * quad + i] is H[4 * quad] times H[i], so the quads of a row differ in their peaks only by a sign.
  const int column = peak_column(scale_word);
  float4 peaks;
  FV_UNROLL
  for (int i = 0; i < 4; ++i) peaks[i] = times_hadamard(float_of(scale_word << 16), i, column);
  const float sign = times_hadamard(1.0f, int(4 * quad_of<FORMAT>(part, n)), column);
  const float4 levels = float4(as_type<uchar4>(codes[n / 2] >> n % 2 * 4 & 0x0f0f0f0fu));
  return Quad(fma(levels, float4(scale), fma(peaks, float4(sign), float4(-7.5f * scale))));
}

template <typename Block, typename W, int FORMAT>
FV_INLINE void store_block(Block to, const thread FetchedCodes<W, FORMAT>& from, ThreadId tid) {
  typedef FetchedCodes<W, FORMAT> Fetched;
  FV_UNROLL
  for (int i = 0; i < Fetched::kFetches; ++i) {
    const HalfGroup part = half_group(i, Fetched::kGroups, tid);
    const uint own = from.scales[i], other = simd_shuffle_xor(own, ushort(1));
    if (part.pair >= BLOCK_ROWS / 2) continue;
    FV_UNROLL
    for (int n = 0; n < 4; ++n) {
      store_pair(to, part.pair, quad_of<FORMAT>(part, n),
                 decode_quad<FORMAT>(from.even[i], part, n, part.side == 0 ? own : other),
                 decode_quad<FORMAT>(from.odd[i], part, n, part.side == 0 ? other : own));
    }
  }
}

// As in paged_kv.h, a key in a page that is out of range reads as NaN, and its value as zero.
FV_INLINE void fetch_keys(thread FetchedKeys& to, thread KvSource& source, constant AttentionParams& p, BlockKeys keys,
                          ThreadId tid) {
  look_up(source, p, keys, tid);
  fetch_codes(to, source.k, source.key, kNanBits, tid);
}

FV_INLINE void fetch_values(thread FetchedValues& to, thread KvSource& source, constant AttentionParams&, BlockKeys,
                            ThreadId tid) {
  fetch_codes(to, source.v, source.value, 0u, tid);
}

FV_INLINE void clear_bad_keys(thread FetchedKeys& keys, KvSource source, ThreadId tid) {
  if (!simd_any(source.key == kBadPage)) return;
  FV_UNROLL
  for (int i = 0; i < FetchedKeys::kFetches; ++i) {
    const HalfGroup part = half_group(i, FetchedKeys::kGroups, tid);
    if (shuffle_offset(source.key, 2 * part.pair + uint(part.side)) == kBadPage) keys.scales[i] = 0u;
  }
}

FV_INLINE void store_values(RowMajorBlock<ValueWidth> to, const thread FetchedValues& from, ThreadId tid) {
  store_block(to, from, tid);
}

FV_INLINE void dequantize_scores(thread ScoreTile& s, KvSource) { multiply(s, kRotatedScoreFactor); }

FV_INLINE void dequantize_output(thread Accumulator<ValueWidth>& o, KvSource, ThreadId tid) { rotate_back(o, tid); }
