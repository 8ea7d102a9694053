// Checking a pair of caches, and bringing both layouts to one form.
#pragma once

#include "ops/checks.h"
#include "problem/token_problem.h"

namespace foveal {

enum class CacheLayout : uint8_t { flash, split };

/// What the caches must hold.
struct CacheContents {
  DType dtype;
  int64_t heads, dim, dim_v;
};

/// Nothing for a choice that is not int8 or int4.
std::optional<Format> integer_format(CacheDType asked);

/// The columns in each row of a flash value cache with this many elements, beside keys of `dim`. For a number that
/// suits no row of its format it gives `dim`, and take_caches then names the fault.
int64_t flash_dim_v(const CacheOptions& options, int64_t elements, int64_t dim);

/// The keys' cache and the values'.
std::array<PagedCache, 2> take_caches(const Checker& check, const TensorView& keys, const TensorView& values,
                                      const CacheOptions& options, CacheLayout layout, const CacheContents& contents);

/// Checks the scales that are arrays, which must be on the host. On a GPU the kernels do that.
void check_scales(const Checker& check, const std::array<PagedCache, 2>& caches);

}  // namespace foveal
