// Finding the rows of a key block in a paged KV cache, through the block table.
#pragma once

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/threads/scratch.h"
#include "base/numbers.h"

namespace foveal::cpu {

/// The rows of the key cache or of the value cache, up to a key block at a time.
class PagedRows {
 public:
  PagedRows(const Paging& paging, const Strided& cache, const CacheForm& form, int64_t columns);

  /// With the padding of an int8 or int4 cache.
  int64_t columns() const { return columns_; }

  void allocate(Arena& arena, int64_t keys);

  /// Where the rows start in the cache. They stay valid through the next kLiveBlocks - 1 calls.
  Rows at(const Sequence& sequence, int64_t kv_head, int64_t begin, int64_t count);
  /// The same for listed keys.
  Rows at(const Sequence& sequence, int64_t kv_head, const int32_t* keys, int64_t count);

  /// What to prefetch for rows from `at`. Where a page interleaves its rows, as a split cache's does, each row stands
  /// for an equal contiguous part of the page. Integer rows become their bytes.
  Rows footprint(Rows rows) const;

  /// Whether the decode kernels take the rows where they lie.
  bool in_place() const { return contiguous_; }
  /// A copy that any kernel can read, which lasts until the next.
  Rows copied(const Kernels& kernels, const Rows& rows) const;
  /// The same for an int8 or int4 cache.
  Rows dequantized(const Kernels& kernels, const Rows& rows, DType dtype) const;

  /// What the elements, as the kernels read them, are to be multiplied by.
  float scale(const Kernels& kernels, int64_t kv_head) const;

 private:
  /// The offsets of this many blocks are kept in a ring: a work tile's last three, and the next one's first.
  static constexpr int kLiveBlocks = 4;

  /// Takes the ring's next offsets. runs(add) calls add(page, slot, keys) for each run of keys within a page.
  template <class Runs>
  Rows from_runs(const Sequence& sequence, int64_t kv_head, const Runs& runs);

  const Paging& paging_;
  const Strided& cache_;
  const CacheForm& form_;
  int64_t columns_, keys_ = 0;
  bool contiguous_, interleaved_;
  int ring_index_ = 0;
  int64_t *offsets_ = nullptr, *footprints_ = nullptr, *copy_offsets_ = nullptr;
  float* copy_ = nullptr;
};

}  // namespace foveal::cpu
