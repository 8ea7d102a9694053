// From Q K^T to scores, and back: the scale or the presets, the mask tensor, the call's functions, and their
// derivative. The forward and every backward kernel share this code.
//
// Macros, beside those of functions.h and presets.h:
//   DROPOUT          0, 1 or kAtRunTime
//   MASK_DTYPE       or kAbsent
//   CONTIGUOUS_MASK  whether its columns lie side by side
#pragma once

#include "backends/metal/common/kernels/functions.h"
#include "backends/metal/common/kernels/presets.h"
#include "block_map.h"
#include "dropout.h"
#include "visibility.h"

// With chosen keys there is no block map, so the forward itself reports the functions' faults.
#ifdef FAULT_FUNCTION
#include "faults.h"
#define FV_FAULT_PARAMS device Fault *function_faults,
#else
#define FV_FAULT_PARAMS
#endif

typedef TypeOf<MASK_DTYPE>::Type MaskElement;

FV_INLINE bool has_dropout(constant AttentionParams& p) {
  return DROPOUT == kAtRunTime ? p.dropout.threshold != 0 : DROPOUT != 0;
}

// What a kernel's rows are. It passes a constant, so the choices that depend on this cost nothing.
enum RowKind : int32_t { kQueryRows, kKeyRows };

// What the steps need for one row of one query head.
struct ScoreRow {
  RowKind kind;
  int batch;
  uint head;
  int index;     // of the row's query or key, within its sequence
  int q_offset;  // query i sits on key i + q_offset
  const device MaskElement* mask;
  float per_head;
  DropoutStream dropout;
  Functions functions;
#ifdef FAULT_FUNCTION
  device Fault* faults;
#endif
};

FV_INLINE ScoreRow score_row(constant AttentionParams& p, RowKind kind, WorkTile tile, Row row,
                             const device MaskElement* mask, const device uchar* per_head, const device int* seeds,
                             Functions functions) {
  const int offset = tile.sequence.offset, index = row.position - offset,
            q_offset = kind == kKeyRows ? -offset : offset;
  ScoreRow result = ScoreRow{kind, row.batch, row.head, index, q_offset, mask, 0.0f, DropoutStream{0u, 0u}, functions};
  if (MASK_DTYPE != kAbsent) result.mask += offset_of(p.mask, row);
#ifdef PRESET_FUNCTION
  if (present(p.per_head)) result.per_head = load_per_head(per_head, p.per_head, row.batch, row.head);
#endif
  if (has_dropout(p)) result.dropout = dropout_stream(p.dropout, seeds, row.batch, row.head, index);
  return result;
}

FV_INLINE ScoreIndex score_index(ScoreRow row, int column) {
  if (row.kind == kKeyRows) return ScoreIndex{row.batch, row.head, column, row.index};
  return ScoreIndex{row.batch, row.head, row.index, column};
}

// The mask tensor's entries. Columns past the threadgroup's may lie past the tensor, and are left for
// mask_partial_block. 64-bit multiplications are slow, so one serves a whole block of neighbours.
FV_INLINE void read_mask_tensor(thread ScoreTile& entries, ScoreRow row, long stride, Columns columns, ThreadId tid) {
  if (CONTIGUOUS_MASK) stride = 1;
  const long to_next_pair = 7 * stride;
  long at = column_at(columns, tid, 0) * stride;
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const int column = column_at(columns, tid, n);
    const long entry = kChoosesKeys ? column * stride : column < columns.visible.end ? at : 0;
    entries.pairs[n / 2][n % 2] = MASK_DTYPE == kAbsent ? 0.0f : float(row.mask[entry]);
    at += n % 2 == 0 ? stride : to_next_pair;
  }
}

// The presets take a floating mask's `entries` as the bias. A boolean mask hides scores after them.
FV_INLINE void apply_presets_and_mask(thread ScoreTile& s, thread ScoreTile& slopes, const thread ScoreTile& entries,
                                      constant AttentionParams& p, ScoreRow row, Columns columns, ThreadId tid) {
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float product = s.pairs[n / 2][n % 2], entry = entries.pairs[n / 2][n % 2];
#ifdef PRESET_FUNCTION
    const ScoreIndex at = score_index(row, column_at(columns, tid, n));
    const PresetResults results = preset_function(PresetArguments{p.preset_numbers}, product,
                                                  float(at.key - (at.query + row.q_offset)), row.per_head, entry);
    const float score = results.at[kPresetScore];
    slopes.pairs[n / 2][n % 2] = results.at[kPresetSlope];
#else
    static_assert(MASK_DTYPE == kAbsent || MASK_DTYPE == kBoolean, "a bias is added by the presets");
    const float score = product * p.scale;
#endif
    s.pairs[n / 2][n % 2] = MASK_DTYPE == kBoolean ? mask_if(is_zero(entry), score) : score;
  }
}

// Where a function is evaluated for a lane's score n. Padding repeats the last column, as it does the last row.
FV_INLINE ScoreIndex function_index(ScoreRow row, Columns columns, ThreadId tid, int n) {
  const int column = column_at(columns, tid, n);
  return score_index(row, kChoosesKeys ? column : min(column, columns.visible.end - 1));
}

// Among the scores that neither their position nor the mask tensor hides.
FV_INLINE void report_faults(const thread ScoreTile& s, constant AttentionParams& p, ScoreRow row, Columns columns,
                             ThreadId tid) {
#ifdef FAULT_FUNCTION
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const ScoreIndex at = function_index(row, columns, tid, n);
    if (!is_minus_infinity(s.pairs[n / 2][n % 2]) && fault_function(row.functions, at))
      report_function_fault(row.faults, p.fault_tag, at.query, at.key);
  }
#endif
}

FV_INLINE void apply_mask_function(thread ScoreTile& s, ScoreRow row, Columns columns, ThreadId tid) {
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const bool shown = mask_function(row.functions, function_index(row, columns, tid, n));
    s.pairs[n / 2][n % 2] = mask_if(!shown, s.pairs[n / 2][n % 2]);
  }
}

// A hidden key stays hidden.
FV_INLINE void apply_score_function(thread ScoreTile& s, ScoreRow row, Columns columns, ThreadId tid) {
#ifdef SCORE_FUNCTION
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float score = s.pairs[n / 2][n % 2];
    s.pairs[n / 2][n % 2] =
        mask_if(is_minus_infinity(score), score_function(row.functions, score, function_index(row, columns, tid, n)));
  }
#endif
}

// What the backward steps need from modify_scores.
struct ScoreRecord {
  ScoreTile preset_slopes;  // the derivative of the presets by the scaled product
  ScoreTile old_scores;     // as the score function took them
};

// Turns Q K^T into scores. Only a `partial` block needs the masks.
FV_INLINE void modify_scores(thread ScoreTile& s, thread ScoreRecord& record, constant AttentionParams& p, ScoreRow row,
                             Columns columns, bool partial, ThreadId tid) {
  ScoreTile entries;
  fill(entries, MASK_DTYPE == kBoolean ? 1.0f : 0.0f);
  if (partial || (MASK_DTYPE != kBoolean && kHasMaskFunction))
    read_mask_tensor(entries, row, p.mask.column_stride, columns, tid);
  apply_presets_and_mask(s, record.preset_slopes, entries, p, row, columns, tid);
  mask_partial_block(s, columns, tid);
  report_faults(s, p, row, columns, tid);
  if (partial) apply_mask_function(s, row, columns, tid);
  record.old_scores = s;
  apply_score_function(s, row, columns, tid);
}

#ifdef SCORE_GRADIENTS
FV_INLINE ScoreGradients gradients_at(const thread ScoreRecord& record, ScoreRow row, Columns columns, ThreadId tid,
                                      int n) {
  return score_gradients(row.functions, record.old_scores.pairs[n / 2][n % 2], function_index(row, columns, tid, n));
}
#endif

// From the gradients of the score function's results to those of its inputs, which are also the bias's. Where a weight
// is zero, the derivative may be NaN.
FV_INLINE void score_function_backward(thread ScoreTile& ds, const thread ScoreRecord& record, ScoreRow row,
                                       Columns columns, ThreadId tid) {
#ifdef SCORE_GRADIENTS
  FV_UNROLL
  for (int n = 0; n < 2 * kScorePairs; ++n) {
    const float upstream = ds.pairs[n / 2][n % 2];
    const float derivative = gradients_at(record, row, columns, tid, n).by_score;
    ds.pairs[n / 2][n % 2] = is_zero(upstream) ? 0.0f : upstream * derivative;
  }
#endif
}

// From there to the gradients of the scaled products. The scale itself is applied once, in the epilogue.
FV_INLINE void presets_backward(thread ScoreTile& ds, const thread ScoreRecord& record, Columns columns, ThreadId tid) {
#ifdef PRESET_FUNCTION
  multiply(ds, record.preset_slopes);
  zero_unchosen(ds, columns, tid);
#endif
}
