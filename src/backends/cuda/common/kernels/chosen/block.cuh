// A block of a list of chosen keys, as a thread's part of an accumulator meets it: which keys its columns are, and
// which of them its two rows may see.
//
// Macros, beside those of scores.cuh and key_list.cuh:
//   FAULT_FUNCTION  Variant::fault, if there is one. There is no block mask, whose builder would look for faults.
#pragma once

#include "backends/cuda/common/kernels/chosen/key_list.cuh"
#include "backends/cuda/common/kernels/function_mask.cuh"

#if CHOSEN

#ifdef FAULT_FUNCTION
FV_FUNCTION(fault_function, FAULT_FUNCTION)
constexpr bool FINDS_FAULTS = true;
#else
FV_FUNCTION(fault_function, )
constexpr bool FINDS_FAULTS = false;
#endif

// The block has 2 N keys.
template <int N>
struct ListedBlock {
  // The keys whose bits are sure to lie in one word.
  static constexpr int ALIGNMENT = 2 * N & -2 * N, SPAN = ALIGNMENT < 32 * UNIT ? ALIGNMENT : 32 * UNIT;
  static constexpr bool NEEDS_KEYS = NEEDS_SCORE_INDEX || PRESETS_ARE_POSITIONAL || MASK != kAbsent;

  int position;
  u32 words[2][2 * N / SPAN];
  int keys[N / 2];  // of the thread's columns; see KeyList::key_in

  FV_INLINE static int column_number(int i) { return i / 4 * 2 + i % 2; }
  FV_INLINE int key_of(int i) const { return keys[column_number(i)]; }

  FV_INLINE void find_keys(const KeyList& list, const Tile& t) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int at = position + first_column() + column_of(i);
      if (row_of(i) == 0) keys[column_number(i)] = KeyList::key_in(t, list.unit_at(at), at);
    }
  }

  // Ahead of Q K^T, which hides the latency. A row that is not there has a negative member.
  FV_INLINE void fetch(const KeyLists& all, const KeyList& list, const int (&members)[2], int first) {
    position = first;
#pragma unroll
    for (int i = 0; i < 4 * N / SPAN; ++i)
      words[i % 2][i / 2] = list.word_of(all, members[i % 2], first + i / 2 * SPAN);
  }

  // Hides what a row did not choose. The list has left out the units that position hides from it altogether.
  FV_INLINE void hide(float (&s)[N], const AttentionParams& p, const KeyList& list, const Tile& t,
                      const ScoreRow (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int span = column_of(i) / SPAN;
      const u32 bits = words[row_of(i)][span] >> u32(position + span * SPAN + first_column()) / UNIT % 32;
      if ((bits & 1u << column_of(i) % SPAN / UNIT) == 0) s[i] = -infinity();
    }
    if (__builtin_expect(list.is_inner(position, 2 * N), 1)) return;
    if (!NEEDS_KEYS) find_keys(list, t);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int ahead = key_of(i) - rows[row_of(i)].position;
      if (key_of(i) == t.keys || ahead > p.window_right || (WINDOW && -ahead > p.window_left)) s[i] = -infinity();
    }
  }

  FV_INLINE MaskFragment<N> fetch_mask(const AttentionParams& p, const Tile& t, const ScoreRow (&rows)[2]) const {
    MaskFragment<N> mask;
#if MASK >= 0
    static_assert(MASK != kAbsent && MASK_LAYOUT != kMaskPaired, "macros");
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const char* at = rows[row_of(i)].mask + key_of(i) * p.mask.column_stride * size_of(MASK);
      mask.words[i] = key_of(i) < t.keys ? load_bits<MASK>(at) : 0;
    }
#endif
    return mask;
  }

  FV_INLINE void report_faults(const AttentionParams& p, const KeyList& list, const Tile& t, const ScoreRow (&rows)[2],
                               const MaskFragment<N>& mask) {
    float seen[N] = {};
    mask.apply(seen);
    hide(seen, p, list, t, rows);
    int query = -1, key = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const ScoreIndex index = index_in_block<false>(rows, *this, i);
      if (seen[i] != -infinity() && fault_function(p, index).at[0].truth) query = index.query, key = index.key;
    }
    if (query >= 0) report_function_fault(p.faults.log, p.faults.tag, query, key);
  }

  // Turns the products q . k into scores, under every rule.
  FV_INLINE void score(float (&s)[N], const AttentionParams& p, const KeyList& list, const Tile& t,
                       const ScoreRow (&rows)[2], ScoreDerivative<N>* derivative = nullptr) {
    if (NEEDS_KEYS) find_keys(list, t);
    const MaskFragment<N> mask = fetch_mask(p, t, rows);
    if (FINDS_FAULTS) report_faults(p, list, t, rows, mask);
    apply_score_steps(s, p, rows, *this, mask, true, derivative);
    mask_by_function(s, p, rows, *this);
    // A lone query has chosen all of its list.
    if (list.queries > 1 || position + 2 * N > list.length || !list.is_inner(position, 2 * N))
      hide(s, p, list, t, rows);
  }
};

// See the same in prelude.cuh.
template <int N>
FV_INLINE int start_for(const ListedBlock<N>& block, int i) {
  return ListedBlock<N>::NEEDS_KEYS ? block.key_of(i) - first_column() - column_of(i) : 0;
}

#endif
