// What comes before and after the backward pass over chosen keys. Only the sums of keys that are in some list are
// cleared and read, so that the others cost no more than writing their gradients' zeros.
//
// Macros, beside that of key_list.cuh:
//   ELEMENT   the dtype
//   BLOCK_M   rows in a tile
#include "backends/cuda/chosen/kernels/key_sums.cuh"
#include "backends/cuda/common/kernels/chosen/key_list.cuh"
#include "backends/cuda/common/kernels/vectors.cuh"

#define FV_SUM_KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(kKeySumThreads) name(const __grid_constant__ KeySumParams p)

FV_INLINE u32* marks_of(const KeySumParams& p, u32 batch, u32 head) {
  return p.sums.marks + (u64(batch) * p.lists.heads + min(head, p.lists.heads - 1)) * p.view.seq_k;
}

// The grid has a CTA for each list.
FV_SUM_KERNEL(mark_keys) {
  const u32 place = blockIdx.x % p.view.tiles_per_head, batch_head = blockIdx.x / p.view.tiles_per_head;
  if (place >= tiles_per_head(p.view)) return;
  const u32 batch = batch_head / p.lists.heads, head = batch_head % p.lists.heads;
  const Tile t = tile_of<BLOCK_M>(p.view, batch, 0, place, p.view.pack);
  const KeyList list = KeyList::of(p.view, p.lists, t, head, BLOCK_M).opened();
  u32* marks = marks_of(p, batch, head) + t.first_k + t.first_key;
#pragma unroll 4
  for (int position = threadIdx.x; position < list.length; position += kKeySumThreads) {
    const int key = KeyList::key_in(t, __ldg(list.units + position / UNIT), position);
    if (key < t.keys) marks[key] = 1;
  }
}

// In the other two a warp has a row of the sums.
struct KeyRow {
  const KeySumParams& p;
  const u64 number = (u64(blockIdx.x) * kKeySumThreads + threadIdx.x) / 32;
  const Place place = Place::at(number, p.view.seq_k, p.sums.heads);
  const bool marked = number < p.all_rows && marks_of(p, place.batch, place.head)[place.row] != 0;
  float* const sums = p.sums.rows + number * (p.sums.columns + p.sums.columns_v);

  FV_INLINE void store(const Array& to, const float* from, int columns, float factor) const {
    for (int column = threadIdx.x % 32 * VECTOR; column < columns; column += 32 * VECTOR) {
      float x[VECTOR];
#pragma unroll
      for (int i = 0; i < VECTOR; ++i)
        x[i] =
            factor *
            (marked ? from[column / 32 * 32 + place_of_sum(column % 32 / 16 * 4 + i / 2, column % 16 / 4 + i % 2)] : 0);
      store_vector<ELEMENT>(to, place, column, columns, x);
    }
  }
};

FV_SUM_KERNEL(clear_sums) {
  const KeyRow row = {p};
  for (int i = threadIdx.x % 32; row.marked && i < (p.sums.columns + p.sums.columns_v) / 4; i += 32)
    reinterpret_cast<float4*>(row.sums)[i] = {};
}

FV_SUM_KERNEL(finish_sums) {
  const KeyRow row = {p};
  if (row.number >= p.all_rows) return;
  int unused;
  const bool good = take_indices(unused, unused, unused, p.view, row.place.batch, p.view.seq_k);
  row.store(p.grad_k, row.sums, p.view.dim, good ? p.view.scale : not_a_number());
  row.store(p.grad_v, row.sums + p.sums.columns, p.view.dim_v, good ? p.view.dropout.keep_scale : not_a_number());
}
