// Reads and checks the caller's index tensors, so that the host never has to, and lists what they say. For a transposed
// list, queries and keys come swapped in the parameters and in cu_seqlens, but not in the other tensors.
#include "faults.h"
#include "params.h"

struct Reporter {
  device Fault* faults;
  uint tag;
};

// Leaves `value` as it is if the tensor is absent or the index is bad.
FV_INLINE bool take_index(thread int& value, const device int* indices, constant Array& a, int batch, int2 bounds,
                          Reporter reporter, int argument) {
  if (!present(a)) return true;
  const long index = load_index(indices, a, batch);
  const bool good = index >= bounds[0] && index <= bounds[1];
  if (good) {
    value = int(index);
  } else {
    report_fault(reporter.faults, reporter.tag, argument, uint(batch), index);
  }
  return good;
}

// A thread for each row of a dense batch.
[[kernel]] void list_rows(constant ListingParams& p [[buffer(0)]], device Sequence* sequences [[buffer(1)]],
                          device Fault* faults [[buffer(2)]], const device int* key_starts [[buffer(3)]],
                          const device int* key_ends [[buffer(4)]], const device int* offsets [[buffer(5)]],
                          uint index [[thread_position_in_grid]]) {
  const int batch = int(index);
  if (batch >= p.batch) return;
  const Reporter reporter = {faults, p.fault_tag};
  const bool transposed = p.transposed != 0;
  int start = 0, end = transposed ? p.queries : p.keys, offset = transposed ? -p.offset : p.offset;
  const int2 keys = int2(0, end), shifts = int2(-kMaxOffset, kMaxOffset);
  const bool good = take_index(start, key_starts, p.first, batch, keys, reporter, kKeyStart) &&
                    take_index(end, key_ends, p.second, batch, keys, reporter, p.paged != 0 ? kSeqLens : kKeyEnd) &&
                    take_index(offset, offsets, p.third, batch, shifts, reporter, kQOffset);
  if (!good) end = 0;
  if (p.paged != 0) offset = end - p.queries;
  const uint poison = good ? 0u : kNanBits;
  if (transposed) {
    sequences[batch] = Sequence{batch, 0, 0, p.queries, 0, p.keys, -offset, 0, poison, start, end, 0, 0};
  } else {
    sequences[batch] = Sequence{batch, 0, 0, p.queries, start, end, offset, 0, poison, 0, p.queries, 0, 0};
  }
}

// A packed sequence's tokens.
struct Span {
  long start, end;
  bool good;
};

FV_INLINE Span span_at(const device int* boundaries, constant Array& a, int batch, int count, int tokens,
                       Reporter reporter, int argument) {
  const long start = batch < 0 ? 0 : load_index(boundaries, a, batch);
  const long end = batch == count ? tokens : load_index(boundaries, a, batch + 1);
  const bool start_fits = start >= 0 && start <= tokens, good = start_fits && start <= end && end <= tokens;
  // A start out of range is the end of the span before, which reports it.
  if (start_fits && !good) report_fault(reporter.faults, reporter.tag, argument, uint(batch + 1), end);
  return Span{start, end, good};
}

FV_INLINE Span paged_span(const device int* lengths, constant ListingParams& p, int batch, Reporter reporter) {
  int length = 0;
  const bool good = batch < 0 || batch == p.batch ||
                    take_index(length, lengths, p.second, batch, int2(0, p.keys), reporter, kSeqLens);
  return Span{0, length, good};
}

// An inclusive prefix maximum over the lanes.
FV_INLINE int running_max(int x, uint lane) {
  for (uint step = 1; step < kLanes; step *= 2) {
    const int earlier = simd_shuffle_up(x, ushort(step));
    if (lane >= step) x = max(x, earlier);
  }
  return x;
}

// Lists a packed batch, on one SIMD group. The rows before the first sequence and after the last count as two more
// sequences, with no keys. Where cu_seqlens_q is bad, a sequence gets only rows that no earlier one has, so that every
// row is still in exactly one tile.
[[kernel]] void list_sequences(constant ListingParams& p [[buffer(0)]], device Sequence* sequences [[buffer(1)]],
                               device Fault* faults [[buffer(2)]], const device int* cu_seqlens_q [[buffer(3)]],
                               const device int* cu_seqlens_k [[buffer(4)]], uint lane [[thread_index_in_simdgroup]]) {
  const Reporter reporter = {faults, p.fault_tag};
  int rows_taken = 0;
  uint tiles_taken = 0, words_taken = 0;
  for (int first = -1; first <= p.batch; first += kLanes) {
    const int batch = first + int(lane);
    Span q = Span{0, 0, false}, k = q;
    if (batch <= p.batch) {
      q = span_at(cu_seqlens_q, p.first, batch, p.batch, p.queries, reporter,
                  p.transposed != 0 ? kCuSeqlensK : kCuSeqlensQ);
      k = p.paged != 0 ? paged_span(cu_seqlens_k, p, batch, reporter)
                       : span_at(cu_seqlens_k, p.second, batch, p.batch, p.keys, reporter,
                                 p.transposed != 0 ? kCuSeqlensQ : kCuSeqlensK);
    }
    const int claimed = q.end < rows_taken ? rows_taken : q.end > p.queries ? p.queries : int(q.end);
    const int end = running_max(claimed, lane);
    const int previous_end = simd_shuffle_up(end, ushort(1));
    const int start = lane == 0 ? rows_taken : previous_end;
    const int queries = end - start >= p.least_queries && end - start <= p.most_queries ? end - start : 0;
    const uint tiles = divide_up(uint(queries) * p.pack, p.tile_rows);
    const uint first_tile = tiles_taken + simd_prefix_exclusive_sum(tiles);
    rows_taken = simd_broadcast(end, ushort(kLanes - 1));
    tiles_taken = simd_broadcast(first_tile + tiles, ushort(kLanes - 1));

    const bool real = batch >= 0 && batch < p.batch, good = q.good && q.start == start && (k.good || !real);
    const int first_k = real && good ? int(k.start) : 0, keys = real && good ? int(k.end - k.start) : 0;
    const int offset = p.bottom_right != 0 ? keys - queries : p.offset;
    const uint words = divide_up(min(uint(keys), p.most_columns), p.word_columns);
    const uint first_word = words_taken + simd_prefix_exclusive_sum(tiles * words);
    words_taken = simd_broadcast(first_word + tiles * words, ushort(kLanes - 1));
    if (batch <= p.batch) {
      sequences[batch + 1] = Sequence{real ? batch : 0,     start, first_k, queries,    0,    keys, offset, first_tile,
                                      good ? 0u : kNanBits, 0,     queries, first_word, words};
    }
  }
}
