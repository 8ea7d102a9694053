// Writing and moving the blocks of a paged KV cache. docs/reference/cache.md defines the operations and the layouts.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "foveal/runtime.h"
#include "foveal/tensor.h"

namespace foveal {

/// `automatic` goes by the cache's dtype, and reads uint8 as e4m3. An `int8` or `int4` cache is uint8 in the flash
/// layout, and its rows hold their own scales.
enum class CacheDType : uint8_t { automatic, fp8_e4m3, fp8_e5m2, int8, int4 };

/// The last axis of a uint8 cache for heads of `dim` columns, in any format but `automatic`.
int64_t cache_row_bytes(int64_t dim, CacheDType kv_cache_dtype);

/// A number, or a floating tensor with one element or one for each head. An fp8 cache stores x / scale.
using CacheScale = std::variant<double, TensorView>;

struct CacheOptions {
  CacheDType kv_cache_dtype = CacheDType::automatic;
  CacheScale k_scale = 1.0, v_scale = 1.0;
  /// If set, the values' format, and `kv_cache_dtype` is the keys' alone. Only `int8` and `int4` may differ.
  std::optional<CacheDType> v_cache_dtype = std::nullopt;
};

/// Writes token t of `key` and `value`, which are [tokens, kv_heads, dim], to slot slot_mapping[t] unless that is
/// negative. The caches are [blocks, kv_heads, dim / x, page, x] and [blocks, kv_heads, dim_v, page].
void reshape_and_cache(const TensorView& key, const TensorView& value, const TensorView& key_cache,
                       const TensorView& value_cache, const TensorView& slot_mapping, const CacheOptions& options = {},
                       const Context& context = {});

/// The same for caches that are [blocks, page, kv_heads, dim].
void reshape_and_cache_flash(const TensorView& key, const TensorView& value, const TensorView& key_cache,
                             const TensorView& value_cache, const TensorView& slot_mapping,
                             const CacheOptions& options = {}, const Context& context = {});

/// In every cache, copies block block_mapping[i][0] to block block_mapping[i][1]. The mapping is on the caches' device
/// or on the host.
void copy_blocks(std::span<const TensorView> key_caches, std::span<const TensorView> value_caches,
                 const TensorView& block_mapping, const Context& context = {});

/// Copies blocks from one cache to another, on one device or between a device and the host.
void swap_blocks(const TensorView& src, const TensorView& dst, const TensorView& block_mapping,
                 const Context& context = {});

}  // namespace foveal
