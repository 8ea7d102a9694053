// Reading an int8 or int4 cache with any instruction set: dequantising its rows, and the rotation that goes with them.
// problem/integer_rows.h has the format.
#pragma once

#include "backends/cpu/kernels/rows.h"
#include "problem/integer_rows.h"

namespace foveal::cpu {

/// The columns of a group, and of a whole section
constexpr int kGroup = gpu::kGroupColumns, kSection = gpu::kSectionGroups * kGroup;

/// The columns of one group.
template <class V>
using Group = Float<V>[kGroup / V::kLanes];

/// gpu::hadamard, from the stage that pairs columns kDistance apart.
template <class V, int kDistance = 1>
FOVEAL_INLINE void hadamard(Group<V>& x) {
  FOVEAL_UNROLL
  for (int i = 0; i < kGroup / V::kLanes; ++i) {
    if constexpr (kDistance < V::kLanes) {
      x[i] = swap_lanes<V, kDistance>(x[i]) + ((lane_numbers<V>() & kDistance) != 0 ? -x[i] : x[i]);
    } else if (constexpr int kApart = kDistance / V::kLanes; (i & kApart) == 0) {
      const Float<V> a = x[i], b = x[i | kApart];
      x[i] = a + b, x[i | kApart] = a - b;
    }
  }
  if constexpr (2 * kDistance < kGroup) hadamard<V, 2 * kDistance>(x);
}

template <class V>
struct IntegerRows {
  /// Calls visit(column, vector) over a row of whole groups.
  template <class Visit>
  FOVEAL_INLINE static void for_each_vector(int format, const void* row, int columns, const Visit& visit) {
    const auto* codes = static_cast<const Flag*>(row);
    if (format == gpu::kInt8Rows) return for_each_group<gpu::kInt8Rows>(codes, columns, visit);
    for_each_group<gpu::kInt4Rows>(codes, columns, visit);
  }

  static void dequantize(const Rows source, const Rows& target) {
    const auto fill = [&](auto* base) {
      for (int row = 0; row < source.count; ++row) {
        for_each_vector(source.integers, static_cast<const char*>(source.base) + source.offsets[row], source.columns,
                        [to = base + target.offsets[row]](int column, Float<V> x) { store<V>(to + column, x); });
      }
    };
    target.dtype == DType::bfloat16 ? fill(static_cast<BFloat*>(target.base)) : fill(static_cast<float*>(target.base));
  }

  static void rotate_queries(const Rows& queries, float factor, float* target) {
    const int64_t stride = gpu::count_groups(queries.columns) * kGroup;
    clear<V>(target, queries.count * stride);
    cpu::for_each_vector<V>(queries, [=](int row, int column, Float<V> x) {
      store<V>(target + row * stride + column, x * factor * twice_flipped(column % kGroup));
    });
    for (float* at = target; at < target + queries.count * stride; at += kGroup) {
      Group<V> x;
      load_rotated(at, x);
      __builtin_memcpy(at, x, sizeof x);
    }
  }

  static void restore_values(const float* source, const FloatRows& target) {
    const int stride = padded<V>(target.columns);
    for (float* row = target.first; row < target.first + int64_t{target.count} * stride; row += stride) {
      for (int first = 0; first < stride; first += kGroup, source += kGroup) {
        Group<V> x;
        load_rotated(source, x);
        FOVEAL_UNROLL
        for (int column = 0; column < kGroup; column += V::kLanes) {
          if (first + column < stride) store<V>(row + first + column, x[column / V::kLanes] * twice_flipped(column));
        }
      }
    }
  }

  static constexpr IntegerKernels kKernels = {dequantize, rotate_queries, restore_values};

 private:
  /// The matrices H and 2 D of the rotation.
  struct Matrices {
    consteval Matrices() {
      for (int row = 0; row < kGroup; ++row) {
        twice_d[row] = (gpu::kFlippedColumns >> row & 1) != 0 ? -2 : 2;
        for (int column = 0; column < kGroup; ++column) h[row][column] = __builtin_parity(row & column) != 0 ? -1 : 1;
      }
    }

    alignas(kCacheLine) float h[kGroup][kGroup]{}, twice_d[kGroup]{};
  };
  static constexpr Matrices kMatrices{};

  FOVEAL_INLINE static Float<V> twice_flipped(int column) { return load<V>(kMatrices.twice_d + column); }

  FOVEAL_INLINE static void load_rotated(const float* source, Group<V>& x) {
    FOVEAL_UNROLL
    for (int i = 0; i < kGroup / V::kLanes; ++i) x[i] = load<V>(source + i * V::kLanes);
    hadamard<V>(x);
  }

  template <int kFormat, class Visit>
  FOVEAL_INLINE static void for_each_group(const Flag* section, int columns, const Visit& visit) {
    for (int first = 0; first < columns; section += gpu::section_bytes(kFormat, gpu::kSectionGroups)) {
      const int groups = min<V>((columns - first) / kGroup, gpu::kSectionGroups);
      const Flag *codes = section, *words = section + groups * gpu::group_code_bytes(kFormat);
      for (int group = 0; group < groups; ++group, first += kGroup, codes += gpu::group_code_bytes(kFormat)) {
        uint32_t word = 0;
        __builtin_memcpy(&word, words + (kFormat == gpu::kInt4Rows ? 4 * group : 0), sizeof word);
        const Bits<V> both = Bits<V>{} + word;
        if constexpr (kFormat == gpu::kInt8Rows) {
          FOVEAL_UNROLL
          for (int at = 0; at < kGroup; at += V::kLanes)
            visit(first + at, real<V>((V::widen(codes + at) ^ 128) - 128) * as_float<V>(both));
        } else {
          const Float<V> scale = as_float<V>(both & 0xffff0000U), peak = as_float<V>(both << 16), low = scale * -7.5f;
          const float* signs = kMatrices.h[gpu::peak_column(word)];
          FOVEAL_UNROLL
          for (int at = 0; at < kGroup; at += V::kLanes) {
            const Int<V> bytes = V::widen(codes + at % (kGroup / 2)), code = at < kGroup / 2 ? bytes & 15 : bytes >> 4;
            visit(first + at, V::fma(real<V>(code), scale, V::fma(load<V>(signs + at), peak, low)));
          }
        }
      }
    }
  }
};

}  // namespace foveal::cpu
