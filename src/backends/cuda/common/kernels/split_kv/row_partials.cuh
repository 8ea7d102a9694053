// Where the combine finds the partial results of a row.
#pragma once

#include "backends/cuda/common/kernels/split_kv/work_tile.cuh"

// A lane has a vector of four columns in each 128.
constexpr int COMBINE_VECTORS = ceil_div(DIM_V, 128);

struct Partial {
  const float* vectors[COMBINE_VECTORS];
  const float* statistics;  // the row max and the row sum
};

// What the shared tiles have left for one sequence. Their kernel may have other tiles and chunks than this one.
struct SharedPartials {
  u32 first_slot[kPrefixLevels], splits[kPrefixLevels], count = 0;

  FV_INLINE SharedPartials() {}
  FV_INLINE SharedPartials(const Prefixes& prefixes, const Tile& t) {
    const PrefixSequence sequence = prefixes.sequences[t.batch];
    const int levels = t.keys > 0 ? sequence.levels : 0;
#pragma unroll
    for (int level = 0; level < kPrefixLevels; ++level) {
      const PrefixGroup& group = prefixes.groups[level < levels ? sequence.groups[level] : 0];
      splits[level] = level < levels ? group.splits : 0;
      first_slot[level] = level < levels ? group.first_slot + sequence.members[level] * splits[level] : 0;
      count += splits[level];
    }
  }
};

// Those of the row's own splits, and then any that its shared prefix has.
struct RowPartials {
  const float* own;
  u32 own_count;
  int column;  // this lane's first

  const float* shared_line;
  u32 shared_first[kPrefixLevels], shared_step;
  i64 shared_columns[COMBINE_VECTORS];

  FV_INLINE void find_shared(const SplitKvParams& p, const SharedPartials& shared, WorkTile::Place place, int chunk) {
    const Prefixes& other = p.prefixes;
    shared_step = other.columns + kPartialExtra;
    const i64 line_floats = i64(other.line_partials) * shared_step;
    shared_line = other.partials + place.head / other.pack * other.chunks * line_floats;
    const u32 row = place.query * other.pack + place.head % other.pack;
#pragma unroll
    for (int level = 0; level < kPrefixLevels; ++level)
      shared_first[level] = shared.first_slot[level] * other.pack + row * shared.splits[level];
#pragma unroll
    for (int j = 0; j < COMBINE_VECTORS; ++j) {
      const u32 at = min(chunk + column + 128 * j, (p.dim_v - 1) & -4);
      shared_columns[j] = at / other.columns * line_floats + at % other.columns;
    }
  }

  FV_INLINE Partial at(const SharedPartials& shared, u32 number) const {
    const bool is_own = !PREFIXES || number < own_count;
    u32 index = 0;
    int rest = number - own_count;
#pragma unroll
    for (int level = 0; PREFIXES && level < kPrefixLevels; rest -= shared.splits[level++])
      index = rest >= 0 ? shared_first[level] + rest : index;
    const float* start = is_own ? own + number * PARTIAL_FLOATS : shared_line + u64(index) * shared_step;
    Partial partial;
#pragma unroll
    for (int j = 0; j < COMBINE_VECTORS; ++j) {
      const int own_column = 128 * (j + 1) <= DIM_V ? column : min(column, DIM_V - 4 - 128 * j);
      partial.vectors[j] = is_own ? start + own_column + 128 * j : start + shared_columns[j];
    }
    partial.statistics = start + (is_own ? DIM_V : shared_step - kPartialExtra);
    return partial;
  }
};
