// Operand formats: how keys or values are stored, and so what a kernel must do to multiply by them.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "foveal/tensor.h"
#include "problem/constants.h"
#include "problem/integer_rows.h"

namespace foveal {

/// Kernels get these as numbers. The plain formats and fp8 have those of their dtypes.
enum class Format : uint8_t {
  float32 = constants::kFloat32,
  float16 = constants::kFloat16,
  bfloat16 = constants::kBfloat16,
  fp8_e4m3 = constants::kFloat8E4m3,  ///< With a scale for each head, which the caller gives
  fp8_e5m2 = constants::kFloat8E5m2,
  int8 = constants::kInt8Rows,  ///< Rotated, with scales within each row; see integer_rows.h
  int4 = constants::kInt4Rows,
};

/// The format of an array whose dtype says it all, as that of an integer cache, uint8, does not.
constexpr Format format_of(DType dtype) { return static_cast<Format>(dtype); }

constexpr bool is_fp8(Format format) { return format == Format::fp8_e4m3 || format == Format::fp8_e5m2; }
constexpr bool is_integer(Format format) { return format == Format::int8 || format == Format::int4; }

/// The most columns that a row of an integer cache may have.
constexpr int64_t kMaxIntegerDim = 1 << 20;

/// The bytes that `dim` columns take.
constexpr int64_t row_bytes(Format format, int64_t dim) {
  if (is_integer(format)) return gpu::row_bytes(static_cast<int>(format), gpu::count_groups(static_cast<int>(dim)));
  return dim * (is_fp8(format) ? 1 : format == Format::float32 ? 4 : 2);
}

/// An integer cache's rows are padded, so their size alone does not give dim_v. It is the keys' `dim` if that fits, or
/// else the multiple of 32 that does. There is none if no row has so many bytes.
constexpr std::optional<int64_t> dim_of_values(Format format, int64_t bytes, int64_t dim) {
  if (dim >= 1 && dim <= kMaxIntegerDim && row_bytes(format, dim) == bytes) return dim;
  if (bytes < 1 || bytes > row_bytes(format, kMaxIntegerDim)) return std::nullopt;
  constexpr int64_t kSection = int64_t{gpu::kSectionGroups} * gpu::kGroupColumns;
  int64_t columns = bytes / row_bytes(format, kSection) * kSection;
  while (row_bytes(format, columns) < bytes) columns += gpu::kGroupColumns;
  return row_bytes(format, columns) == bytes ? std::optional(columns) : std::nullopt;
}

/// As kv_cache_dtype spells it.
constexpr std::string_view name_of(Format format) {
  switch (format) {
    case Format::float32: return "float32";
    case Format::float16: return "float16";
    case Format::bfloat16: return "bfloat16";
    case Format::fp8_e4m3: return "fp8_e4m3";
    case Format::fp8_e5m2: return "fp8_e5m2";
    case Format::int8: return "int8";
    case Format::int4: return "int4";
  }
  return "";
}

}  // namespace foveal
