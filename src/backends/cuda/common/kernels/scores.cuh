// The score steps, which every attention kernel takes from here, forward and backward:
//
//   apply_score_steps  q . k -> the scale or the presets -> bias or boolean mask -> score function, with derivatives
//   mask_by_position   causal masks, windows and the end of the keys
//
// The mask function comes between them; see function_mask.cuh.
//
// All work on a thread's part of an accumulator: N scores, in two rows.
//
// Macros, beside those of functions.cuh and presets.cuh:
//   WINDOW       keys may be hidden on the left
//   DROPOUT
//   MASK         the mask's dtype, or kAbsent
//   MASK_LAYOUT  see params.h
//   TRUE_SCORES  multiply the scores by their last factor, such as the scale. Otherwise the softmax does so at no cost,
//                and a true score is AttentionParams::unit times the one held.
#pragma once

#include "backends/cuda/common/kernels/presets.cuh"

// A kernel may set this if a thread's two rows are always of one head, and 8 apart.
#ifndef UNPACKED
#define UNPACKED 0
#endif

// Whether anything reads the index of a score. If not, a kernel may leave ScoreRow::index unset, so a step that comes
// to read it must be named here.
constexpr bool NEEDS_SCORE_INDEX = DROPOUT || HAS_SCORE_FUNCTION || HAS_MASK_FUNCTION;

// One of a thread's rows of scores. Rows are queries and columns are keys, except in the backward pass over keys, where
// they are TRANSPOSED. Kernels count columns from the first that the tile may see.
struct ScoreRow {
  int batch, head;
  int index;     // within the sequence; it may lie past the end
  int origin;    // the index of column 0 within the sequence
  int position;  // the column on the row's diagonal
  float per_head;
  const char* mask;  // at column 0
  u32 mask_bits;     // with kMaskByRow

  template <bool TRANSPOSED>
  FV_INLINE ScoreIndex index_of(int column) const {
    return TRANSPOSED ? ScoreIndex{batch, head, origin + column, index}
                      : ScoreIndex{batch, head, index, origin + column};
  }

  FV_INLINE static ScoreRow at(const AttentionParams& p, int batch, int head, int index, int position, int origin) {
    ScoreRow row = {batch, head, index, origin, position};
    if (PRESETS_ARE_POSITIONAL) row.per_head = load_per_head(p.per_head, batch, head);
    if (MASK != kAbsent) {
      row.mask = address_of<MASK>(p.mask, batch, min(index, p.seq_q - 1), head) +
                 origin * p.mask.column_stride * size_of(MASK);
      if (MASK_LAYOUT == kMaskByRow) row.mask_bits = load_bits<MASK>(row.mask);
    }
    return row;
  }
};

// The index of a thread's score i in the block that starts at `column`.
template <bool TRANSPOSED, class Block>
FV_INLINE ScoreIndex index_in_block(const ScoreRow (&rows)[2], const Block& column, int i) {
  const int first = start_for(column, i) + first_column(), r = UNPACKED ? 0 : row_of(i);
  ScoreIndex index = rows[row_of(i)].index_of<TRANSPOSED>(first + column_of(i));
  index.distance = rows[r].index_of<TRANSPOSED>(first).distance;
  index.shift = (column_of(i) - 8 * (row_of(i) - r)) * (TRANSPOSED ? -1 : 1);
  return index;
}

// A thread's part of the mask or bias for one block. It is fetched ahead of Q K^T, which hides the latency.
template <int N, bool PRESENT = MASK != kAbsent>
struct MaskFragment {
  static constexpr int SIZE = size_of(MASK), LAYOUT = MASK_LAYOUT & ~kMaskSameRows;
  static constexpr bool IN_PAIRS = LAYOUT == kMaskPaired, SAME_ROWS = MASK_LAYOUT & kMaskSameRows;
  static constexpr int PER_WORD = IN_PAIRS && SIZE < 4 ? 2 : 1;
  u32 words[N / PER_WORD];

  // The word that has the mask of score i. Where several scores have the same, the other words take no registers.
  FV_INLINE static constexpr int word_of(int i) {
    return LAYOUT == kMaskByRow ? row_of(i) : (SAME_ROWS ? i - 2 * row_of(i) : i) / PER_WORD;
  }

  // The block starts at `key`, and the tile has `keys`.
  FV_INLINE void fetch(const AttentionParams& p, const ScoreRow (&rows)[2], int key, int keys) {
#pragma unroll
    for (int r = 0; LAYOUT == kMaskByRow && r < 2; ++r) words[r] = rows[r].mask_bits;
    const i64 step = LAYOUT == kMaskStrided ? p.mask.column_stride * SIZE : SIZE;
    const int first = key + first_column(), count = keys - first;
    const char* const start[2] = {rows[0].mask + first * step, rows[1].mask + first * step};
#pragma unroll
    for (int i = 0; LAYOUT != kMaskByRow && i < N; i += IN_PAIRS ? 2 : 1) {
      if (SAME_ROWS && row_of(i) == 1) continue;
      const char* at = start[row_of(i)] + column_of(i) * step;
      const bool inside = column_of(i) < count;
      if constexpr (IN_PAIRS && SIZE == 4) {
        const uint2 pair = inside ? __ldg(reinterpret_cast<const uint2*>(at)) : uint2{};
        words[i] = pair.x;
        words[i + 1] = pair.y;
      } else {
        constexpr int WORD = !IN_PAIRS ? MASK : SIZE == 2 ? kFloat32 : kFloat16;  // a type of the size to load
        words[i / PER_WORD] = inside ? load_bits<WORD>(at) : 0;
      }
    }
  }

  // Hiding replaces a score, so that a NaN in a hidden key goes no further. A bias is the presets' last instruction.
  FV_INLINE void apply(float (&s)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 word = words[word_of(i)], shift = i % PER_WORD * 8 * SIZE;
      if constexpr (MASK == kBoolean) {
        if (!(word & 0xffu << shift)) s[i] = -infinity();
      } else {
        s[i] = fv_add_bias(s[i], widen<MASK>(word >> shift));
      }
    }
  }
};

template <int N>
struct MaskFragment<N, false> {
  FV_INLINE void fetch(const AttentionParams&, const ScoreRow (&)[2], int, int) {}
  FV_INLINE void apply(float (&)[N]) const {}
};

// The derivative of the score steps, for the backward pass. The scale is left out: the epilogue applies it, once.
template <int N>
struct ScoreDerivative {
  float of_presets[N], of_function[N];
  float given[N];  // to the score function

  // Multiplies the gradient of score i, or any factor of it, by the score function's derivative. That of a hidden score
  // may be NaN.
  FV_INLINE float through_function(float x, int i) const {
    return !HAS_SCORE_FUNCTION || (DERIVATIVE_VARIES && x == 0) ? x : x * of_function[i];
  }
  // Likewise, by the whole derivative.
  FV_INLINE float times(float x, int i) const {
    return through_function(PRESETS_HAVE_SLOPE ? x * of_presets[i] : x, i);
  }
};

// Turns the products q . k of the block that starts at `column` into scores. A full block needs no `reads_mask`.
template <bool TRANSPOSED = false, int N, class Block>
FV_INLINE void apply_score_steps(float (&s)[N], const AttentionParams& p, const ScoreRow (&rows)[2],
                                 const Block& column, const MaskFragment<N>& mask, bool reads_mask = true,
                                 ScoreDerivative<N>* derivative = nullptr) {
  const int first = start_for(column, 0) + first_column();
  const float distance[2] = {float(first - rows[0].position), float(first - rows[1].position)};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (HAS_PRESETS) {
      const float along_row = distance[row_of(i)] + (start_for(column, i) - start_for(column, 0) + column_of(i));
      const FunctionResults results =
          preset_function(p, s[i], TRANSPOSED ? -along_row : along_row, rows[row_of(i)].per_head);
      s[i] = results.at[TRUE_SCORES ? kBeforeBias : kBeforeFactor].real;
      if (derivative) derivative->of_presets[i] = results.at[kPresetSlope].real;
    } else if (TRUE_SCORES) {
      s[i] *= p.scale;
    }
  }
  // A bias has a loop of its own: in the one above, beside ALiBi, it costs Hopper's forward pass up to 5% in register
  // moves. It is added even to a full block. A branch would keep the compiler from fusing it with the scale, and the
  // forward and backward passes would round the score differently.
  if (MASK != kBoolean || reads_mask) mask.apply(s);

#pragma unroll
  for (int i = 0; HAS_SCORE_FUNCTION && i < N; ++i) {
    const FunctionResults results = score_function(p, index_in_block<TRANSPOSED>(rows, column, i), s[i]);
    if (derivative) {
      derivative->given[i] = s[i];
      derivative->of_function[i] = results.at[1].real;
    }
    if (MASK == kAbsent || s[i] != -infinity()) s[i] = results.at[0].real;
  }
}

// The columns that all of a range of rows may see. A block within them is full, and needs no mask_by_position.
struct FullKeys {
  int first, end;

  FV_INLINE static FullKeys of(const AttentionParams& p, int first_position, int last_position, int keys) {
    return {last_position - p.window_left, min(keys, first_position + p.window_right + 1)};
  }
  FV_INLINE bool cover(int key, int count) const { return key + count <= end && (!WINDOW || key >= first); }
};

// Hides the scores outside each row's window, and those of row r from column keys[r] on.
template <int N>
FV_INLINE void mask_by_position(float (&s)[N], const AttentionParams& p, const ScoreRow (&rows)[2], int key,
                                const int (&keys)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int origin = key + first_column();
    const int first = rows[r].position - p.window_left - origin;
    const int end = min(keys[r], rows[r].position + p.window_right + 1) - origin;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (row_of(i) == r && (column_of(i) >= end || (WINDOW && column_of(i) < first))) s[i] = -infinity();
    }
  }
}
