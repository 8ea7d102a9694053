#include "ops/paged_cache.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "base/numbers.h"
#include "problem/overlap.h"

namespace foveal {
namespace {

/// Takes the view's axes in this order, with -1 for a new one of size 1.
TensorView arranged(const TensorView& view, std::array<int, 5> axes) {
  TensorView result = view;
  result.rank = static_cast<int>(axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    result.shape[i] = axes[i] < 0 ? 1 : view.shape[axes[i]];
    result.strides[i] = result.shape[i] > 1 ? view.strides[axes[i]] : 0;
  }
  return result;
}

DType stored_dtype(const Checker& check, std::string_view name, DType dtype, CacheDType asked, DType elements) {
  if (asked == CacheDType::automatic) {
    check.require(dtype == elements || dtype == DType::uint8 || is_float8(dtype), name, " must be ", elements,
                  " like the keys, or float8 or uint8, but is ", dtype);
    if (dtype == elements || dtype == DType::float8_e5m2) return dtype;
  }
  const DType wanted = asked == CacheDType::fp8_e5m2 ? DType::float8_e5m2 : DType::float8_e4m3;
  check.require(dtype == wanted || dtype == DType::uint8, name, " must be ", wanted,
                " or uint8 to suit kv_cache_dtype, but is ", dtype);
  return wanted;
}

bool is_scale(double scale) {
  return scale >= std::numeric_limits<float>::min() && scale <= std::numeric_limits<float>::max();
}

/// Element `offset` of a floating array on the host.
float number_at(const TensorView& view, int64_t offset) {
  if (view.dtype == DType::float32) return static_cast<const float*>(view.data)[offset];
  const uint32_t bits = static_cast<const uint16_t*>(view.data)[offset];
  if (view.dtype == DType::bfloat16) return std::bit_cast<float>(bits << 16);
  const int exponent = static_cast<int>(bits >> 10 & 0x1f), fraction = static_cast<int>(bits & 0x3ff);
  const float size = exponent == 0x1f ? (fraction == 0 ? INFINITY : NAN)
                     : exponent == 0  ? std::ldexp(static_cast<float>(fraction), -24)
                                      : std::ldexp(static_cast<float>(fraction + 0x400), exponent - 25);
  return bits >> 15 == 0 ? size : -size;
}

void take_scale(const Checker& check, std::string_view name, const CacheScale& scale, PagedCache& cache) {
  if (!is_fp8(cache.format)) return;
  if (const auto* number = std::get_if<double>(&scale)) {
    check.require(is_scale(*number), name, " must be positive and finite in float32, but is ", *number);
    cache.scale = static_cast<float>(*number);
    return;
  }
  const auto& view = std::get<TensorView>(scale);
  const int64_t heads = cache.view.shape[2];
  check.tensor(name, view);
  check.floating(name, view);
  check.read(name, view);
  const bool single = count_of(view) == 1;
  check.require(single || (view.rank == 1 && view.shape[0] == heads), name,
                " must have one element or be [kv_heads] = [", heads, "], but is ", view);
  cache.scales =
      TensorView(view.data, view.dtype, std::array{heads}, std::array{single ? 0 : view.strides[0]}, view.device);
}

CacheDType values_dtype(const CacheOptions& options) { return options.v_cache_dtype.value_or(options.kv_cache_dtype); }

/// `rows` is the cache's first three axes.
PagedCache take_integer_cache(const Checker& check, std::string_view name, const TensorView& view, Format format,
                              std::array<int64_t, 3> rows, int64_t dim) {
  check.require(view.dtype == DType::uint8, name, " must be uint8 to hold ", name_of(format), ", but is ", view.dtype);
  check.require(dim <= kMaxIntegerDim, "a head of an ", name_of(format), " cache may have ", kMaxIntegerDim,
                " columns, but has ", dim);
  const int64_t bytes = row_bytes(format, dim);
  check.require(view.rank != 4 || view.shape[3] == bytes, "the last axis of ", name, " must be cache_row_bytes(", dim,
                ", '", name_of(format), "') = ", bytes, ", but the cache is ", view);
  check.shape(name, view, "[blocks, page, kv_heads, row bytes]", {rows[0], rows[1], rows[2], bytes});
  const PagedCache cache = {arranged(view, {0, 1, 2, -1, 3}), format};
  const auto& strides = cache.view.strides;
  const int64_t past = reinterpret_cast<intptr_t>(view.data) % 4;
  check.require(is_empty(view) || (strides[4] == 1 && (past | strides[0] | strides[1] | strides[2]) % 4 == 0),
                "the rows of an ", name_of(format), " cache must be contiguous and start on 4 bytes, but ", name,
                " has strides (", view.strides[0], ", ", view.strides[1], ", ", view.strides[2], ", ", view.strides[3],
                ") and starts ", past, " bytes past such a place");
  return cache;
}

std::array<PagedCache, 2> take_integer_caches(const Checker& check, const TensorView& keys, const TensorView& values,
                                              std::array<Format, 2> formats, const CacheContents& contents) {
  const auto& [dtype, heads, dim, dim_v] = contents;
  const std::array rows = {keys.shape[0], keys.shape[1], heads};
  const std::array caches = {take_integer_cache(check, "key_cache", keys, formats[0], rows, dim),
                             take_integer_cache(check, "value_cache", values, formats[1], rows, dim_v)};
  const int64_t read_as = dim_of_values(formats[1], values.shape[3], dim).value_or(dim_v);
  check.require(read_as == dim_v, "an ", name_of(formats[1]), " value_cache ", values, " beside keys of dim ", dim,
                " holds ", read_as, " columns, but dim_v is ", dim_v, "; pad the keys and values to multiples of 32");
  constexpr int64_t kSection = int64_t{gpu::kSectionGroups} * gpu::kGroupColumns;
  const bool is_view = !is_empty(keys) && keys.data == values.data;
  check.require(!is_view || (formats[0] == formats[1] && (dim_v == dim || (dim_v < dim && dim_v % kSection == 0))),
                "value_cache may be a view of an integer key_cache only if both have one format, and dim_v is dim or a "
                "smaller multiple of ",
                kSection, ", but they are ", name_of(formats[0]), " of dim ", dim, " and ", name_of(formats[1]),
                " of dim_v ", dim_v);
  return caches;
}

void check_slots(const Checker& check, const TensorView& keys, int64_t page) {
  check.require(page == 0 || keys.shape[0] <= kMaxCount / page, "a cache may have ", kMaxCount,
                " slots, but key_cache is ", keys);
}

}  // namespace

std::optional<Format> integer_format(CacheDType asked) {
  if (asked == CacheDType::int8) return Format::int8;
  if (asked == CacheDType::int4) return Format::int4;
  return std::nullopt;
}

int64_t flash_dim_v(const CacheOptions& options, int64_t elements, int64_t dim) {
  const std::optional<Format> format = integer_format(values_dtype(options));
  return format ? dim_of_values(*format, elements, dim).value_or(dim) : elements;
}

std::array<PagedCache, 2> take_caches(const Checker& check, const TensorView& keys, const TensorView& values,
                                      const CacheOptions& options, CacheLayout layout, const CacheContents& contents) {
  const auto key_format = integer_format(options.kv_cache_dtype), value_format = integer_format(values_dtype(options));
  if (key_format && value_format) {
    check.require(layout == CacheLayout::flash, "an ", name_of(*key_format),
                  " cache has the flash layout, which reshape_and_cache_flash writes, but key_cache ", keys,
                  " is taken for a split one");
    const auto caches = take_integer_caches(check, keys, values, {*key_format, *value_format}, contents);
    check_slots(check, keys, caches[0].page());
    return caches;
  }
  check.require(values_dtype(options) == options.kv_cache_dtype,
                "v_cache_dtype may differ from kv_cache_dtype only if each is int8 or int4");
  const auto& [dtype, heads, dim, dim_v] = contents;
  const int64_t blocks = keys.shape[0];
  std::array<PagedCache, 2> caches;
  if (layout == CacheLayout::flash) {
    check.require(keys.rank == 4, "key_cache must be [blocks, page, kv_heads, dim], but is ", keys);
    check.shape("key_cache", keys, "[blocks, page, kv_heads, dim]", {blocks, keys.shape[1], heads, dim});
    check.shape("value_cache", values, "[blocks, page, kv_heads, dim_v]", {blocks, keys.shape[1], heads, dim_v});
    caches = {{{arranged(keys, {0, 1, 2, -1, 3})}, {arranged(values, {0, 1, 2, -1, 3})}}};
  } else {
    const int64_t page = keys.shape[3], x = keys.shape[4];
    check.require(keys.rank == 5 && x > 0 && dim % x == 0,
                  "key_cache must be [blocks, kv_heads, dim / x, page, x], where x divides dim ", dim, ", but is ",
                  keys);
    check.shape("key_cache", keys, "[blocks, kv_heads, dim / x, page, x]", {blocks, heads, dim / x, page, x});
    check.shape("value_cache", values, "[blocks, kv_heads, dim_v, page]", {blocks, heads, dim_v, page});
    caches = {{{arranged(keys, {0, 3, 1, 2, 4})}, {arranged(values, {0, 3, 1, -1, 2})}}};
  }
  check_slots(check, keys, caches[0].page());
  check.require(values.dtype == keys.dtype, "value_cache must have the dtype of key_cache, ", keys.dtype, ", but is ",
                values.dtype);
  caches[0].view.dtype = caches[1].view.dtype =
      stored_dtype(check, "key_cache", keys.dtype, options.kv_cache_dtype, dtype);
  caches[0].format = caches[1].format = format_of(caches[0].view.dtype);
  take_scale(check, "k_scale", options.k_scale, caches[0]);
  take_scale(check, "v_scale", options.v_scale, caches[1]);
  // Values that are the keys' first columns were stored with the keys' scale, which so takes the default's place.
  if (keys.data == values.data && !caches[1].scales && caches[1].scale == 1) {
    caches[1].scale = caches[0].scale;
    caches[1].scales = caches[0].scales;
  }
  return caches;
}

void check_scales(const Checker& check, const std::array<PagedCache, 2>& caches) {
  for (size_t i = 0; i < caches.size(); ++i) {
    const auto& scales = caches[i].scales;
    if (!scales) continue;
    const char* name = i == 0 ? "k_scale" : "v_scale";
    const int64_t count = scales->strides[0] == 0 ? std::min<int64_t>(scales->shape[0], 1) : scales->shape[0];
    for (int64_t head = 0; head < count; ++head) {
      const float scale = number_at(*scales, head * scales->strides[0]);
      check.require(is_scale(scale), name, " must be positive and finite in float32, but ", name, '[', head, "] is ",
                    scale);
    }
  }
}

}  // namespace foveal
