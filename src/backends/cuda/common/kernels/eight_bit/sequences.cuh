// A sequence's queries, and the keys that they may see. Attention reports a bad index, so here it only means no keys.
#pragma once

#include "backends/cuda/common/kernels/eight_bit/params.h"
#include "backends/cuda/common/kernels/tile.cuh"

struct Sequence {
  int first_q, first_k;  // the tensor rows of query 0 and key 0
  int queries;
  KeyRange keys;

  FV_INLINE int blocks() const { return keys.blocks(BLOCK_N); }

  FV_INLINE static Sequence at(const QuantizeParams& p, u32 batch) {
    Sequence s = {0, 0, p.seq_q};
    int key_start = 0, key_end = p.seq_k;
    BadIndex bad;
    const auto take_span = [&](int& first, int& count, const Indices& boundaries) {
      const int tokens = count;
      bad.take(first, boundaries, kCuSeqlensQ, batch, 0, tokens);
      bad.take(count, boundaries, kCuSeqlensQ, batch + 1, first, tokens);
      count -= first;
    };
    take_span(s.first_q, s.queries, p.cu_seqlens_q);
    take_span(s.first_k, key_end, p.cu_seqlens_k);
    if (PAGED) bad.take(key_end, p.paging.seq_lens, kSeqLens, batch, 0, p.seq_k);
    int offset = p.q_offset + (p.bottom_right ? key_end - s.queries : 0);
    bad.take_ranges(key_start, key_end, offset, p, batch, p.seq_k);
    s.keys = KeyRange::of(key_start, key_end, s.queries, offset, p.window_left, p.window_right, BLOCK_N);
    return bad.argument == 0 && s.queries > 0 ? s : Sequence{};
  }
};

// A well-mixed function of a small number.
FV_INLINE u32 scramble(u32 index) {
  const u32 x = (index + 1) * 0x9e3779b9u;
  return (x ^ x >> 15) * 0x85ebca6bu;
}
