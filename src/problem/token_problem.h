// The checked arguments of the operations that rewrite each token's heads, or move blocks of a cache.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "foveal/rope.h"
#include "problem/problem.h"

namespace foveal {

/// The most tokens in a call, slots in a cache, blocks in a cache, rows in a table, or elements in a token.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - 1;

/// A cache in either layout.
struct PagedCache {
  /// [blocks, page, heads, groups, columns in a group]. fp8 has a float8 dtype, never uint8. An integer cache has one
  /// group, of a row's bytes.
  TensorView view;
  Format format = Format::float32;
  float scale = 1;
  std::optional<TensorView> scales;  ///< [heads]; takes the place of `scale`

  int64_t page() const { return view.shape[1]; }
  int64_t slots() const { return view.shape[0] * page(); }
};

/// One array's way through a call: each head is normalised if there is a weight, rotated if it `rotates`, rounded to
/// its dtype, and stored in `to` or in `cache`. A head that is neither normalised nor rotated keeps its bits.
struct HeadStream {
  TensorView from;  ///< [..., heads, dim], with elements
  std::optional<TensorView> to;
  std::optional<PagedCache> cache;
  std::optional<TensorView> weight;
  bool rotates = false;

  /// In a backward pass, `from` is still the forward's input, and `to` receives its gradient.
  std::optional<TensorView> upstream, grad_weight;

  int64_t heads() const { return from.shape[from.rank - 2]; }
  int64_t dim() const { return from.shape[from.rank - 1]; }
};

/// Has at least one stream. All have the same dtype and leading axes, which number the tokens.
struct TokenProblem {
  std::vector<HeadStream> streams;

  std::optional<RopeTables> tables;     ///< Present if a stream rotates
  std::optional<TensorView> positions;  ///< With the leading axes; if absent, the index along the last of them
  Pairing pairing = Pairing::half;
  bool transposed = false;  ///< Turns the other way, as a backward pass does
  float eps = 0, weight_offset = 0;

  std::optional<TensorView> slots;  ///< Present if a stream has a cache. Tokens past its end have none.
  int64_t slot_limit = 0;
  uint32_t fault_tag = 0;  ///< See Route::fault_tag

  const TensorView& leader() const { return streams.front().from; }
  int token_axes() const { return leader().rank - 2; }
  int64_t tokens() const {
    int64_t count = 1;
    for (int axis = 0; axis < token_axes(); ++axis) count *= leader().shape[axis];
    return count;
  }
  /// Streams with a cache come last.
  bool writes_integers() const {
    const std::optional<PagedCache>& cache = streams.back().cache;
    return cache && is_integer(cache->format);
  }
  int64_t pairs() const { return tables ? tables->cos.shape[1] : 0; }
  /// How far apart the two elements of a pair lie, or 0 if they are neighbours.
  int64_t span(const HeadStream& stream) const {
    if (!stream.rotates || pairing == Pairing::interleaved) return 0;
    return pairing == Pairing::half ? pairs() : stream.dim() / 2;
  }
};

/// The streams all have `upstream`, and the problem is `transposed`.
struct NormBackwardProblem : TokenProblem {};

/// Two caches whose blocks have the same shape and dtype, and have elements. They may be one and the same.
struct BlockCopy {
  TensorView from, to;
};

/// Has at least one copy and one pair. A mapping on the host has been checked. Only one copy, with such a mapping,
/// may cross between a device and the host.
struct BlocksProblem {
  Device device;  ///< The GPU, if any cache is on one
  std::vector<BlockCopy> copies;
  TensorView mapping;      ///< [pairs, 2]
  uint32_t fault_tag = 0;  ///< See Route::fault_tag

  int64_t pairs() const { return mapping.shape[0]; }
  bool mapping_on_host() const { return mapping.device.type == DeviceType::cpu; }
};

/// Element `offset` of an int32 or int64 array on the host.
inline int64_t index_at(const TensorView& view, int64_t offset) {
  return Indices{view.data, view.dtype == DType::int64, 1}[offset];
}

/// The source and the destination of a pair in a mapping on the host.
inline std::array<int64_t, 2> pair_at(const TensorView& mapping, int64_t pair) {
  return {index_at(mapping, pair * mapping.strides[0]),
          index_at(mapping, pair * mapping.strides[0] + mapping.strides[1])};
}

/// The offset of a token, counted through a view's first `axes` axes.
inline int64_t token_offset(const TensorView& view, int axes, int64_t token) {
  int64_t offset = 0;
  for (int axis = axes - 1; axis > 0; --axis) {
    offset += token % view.shape[axis] * view.strides[axis];
    token /= view.shape[axis];
  }
  return offset + token * view.strides[0];
}

}  // namespace foveal
