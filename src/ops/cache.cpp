#include "foveal/cache.h"

#include "ops/token_call.h"

namespace foveal {
namespace {

void write(std::string_view operation, const TensorView& key, const TensorView& value, const CacheSlots& cache,
           CacheLayout layout, const Context& context) {
  TokenCall call(operation, {"key", key});
  call.require_packed();
  call.add_stream({"value", value});
  call.send_to_cache(0, cache, layout);
  call.run(context);
}

}  // namespace

int64_t cache_row_bytes(int64_t dim, CacheDType kv_cache_dtype) {
  const Checker check("cache_row_bytes", "dim", {});
  check.require(dim >= 1 && dim <= kMaxIntegerDim, "dim must be from 1 to ", kMaxIntegerDim, ", but is ", dim);
  check.require(kv_cache_dtype != CacheDType::automatic,
                "kv_cache_dtype must name a format, since with 'auto' a cache has the keys' dtype and dim");
  const std::optional<Format> integers = integer_format(kv_cache_dtype);
  return integers ? row_bytes(*integers, dim) : dim;
}

void reshape_and_cache(const TensorView& key, const TensorView& value, const TensorView& key_cache,
                       const TensorView& value_cache, const TensorView& slot_mapping, const CacheOptions& options,
                       const Context& context) {
  write("reshape_and_cache", key, value, {key_cache, value_cache, slot_mapping, options}, CacheLayout::split, context);
}

void reshape_and_cache_flash(const TensorView& key, const TensorView& value, const TensorView& key_cache,
                             const TensorView& value_cache, const TensorView& slot_mapping, const CacheOptions& options,
                             const Context& context) {
  write("reshape_and_cache_flash", key, value, {key_cache, value_cache, slot_mapping, options}, CacheLayout::flash,
        context);
}

}  // namespace foveal
