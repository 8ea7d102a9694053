// Moving rows between the caller's tensors, in any dtype and with any strides, and padded rows of floats.
#pragma once

#include "backends/cpu/kernels/vector.h"

namespace foveal::cpu {

/// Calls `function` with the base of floating-point rows as a pointer to their element type.
template <class V, class Function>
FOVEAL_INLINE void with_elements(const Rows& rows, const Function& function) {
  switch (rows.dtype) {
    case DType::float16: return function(static_cast<Half*>(rows.base));
    case DType::bfloat16: return function(static_cast<BFloat*>(rows.base));
    default: return function(static_cast<float*>(rows.base));
  }
}

/// with_elements, for rows of a KV cache, which may be fp8.
template <class V, class Function>
FOVEAL_INLINE void with_cache_elements(const Rows& rows, const Function& function) {
  if (rows.dtype == DType::float8_e4m3) return function(static_cast<E4m3*>(rows.base));
  if (rows.dtype == DType::float8_e5m2) return function(static_cast<E5m2*>(rows.base));
  with_elements<V>(rows, function);
}

template <class V>
FOVEAL_INLINE int element_bytes(const Rows& rows) {
  int bytes = 1;
  if (rows.integers == 0) with_cache_elements<V>(rows, [&]<class T>(const T*) { bytes = sizeof(T); });
  return bytes;
}

/// How many leading columns can be moved as whole vectors.
template <class V>
FOVEAL_INLINE int whole_columns(const Rows& rows) {
  return rows.column_stride == 1 ? rows.columns & -V::kLanes : 0;
}

/// The vector at any column of a row with any stride. Past the row's end it reads as zero, or false.
template <class V, class T>
[[gnu::noinline]] Float<V> gather(const T* row, int column, const Rows& rows) {
  T elements[V::kLanes] = {};
  const int count = min<V>(V::kLanes, rows.columns - column);
  if constexpr (requires { V::copy_first(row, count, elements); }) {
    if (rows.column_stride == 1) return V::copy_first(row + column, count, elements), load<V>(elements);
  }
  for (int i = 0; i < count; ++i) {
    __builtin_memcpy(&elements[i], row + (column + i) * rows.column_stride, sizeof(T));
  }
  return load<V>(elements);
}

template <class V, class T>
[[gnu::noinline]] void scatter(T* row, int column, const Rows& rows, Float<V> x) {
  T elements[V::kLanes];
  store<V>(elements, x);
  const int count = min<V>(V::kLanes, rows.columns - column);
  for (int i = 0; i < count; ++i) {
    __builtin_memcpy(row + (column + i) * rows.column_stride, &elements[i], sizeof(T));
  }
}

/// Most heads are a multiple of this. They are so short that a loop over their vectors costs more than its body.
constexpr int kUnrolledColumns = 64;

/// Calls visit(row, column, vector) over the rows, padding included.
template <class V, class T, class Visit>
FOVEAL_INLINE void for_each_vector(const T* base, const Rows& rows, Visit visit) {
  const int count = rows.count, whole = whole_columns<V>(rows), columns = padded<V>(rows.columns);
  const int64_t* const offsets = rows.offsets;
  if (whole == columns && columns % kUnrolledColumns == 0) {
    for (int row = 0; row < count; ++row) {
      const T* source = base + offsets[row];
      for (int64_t first = 0; first < columns; first += kUnrolledColumns) {
        FOVEAL_UNROLL
        for (int at = 0; at < kUnrolledColumns; at += V::kLanes) visit(row, first + at, load<V>(source + first + at));
      }
    }
    return;
  }
  for (int row = 0; row < count; ++row) {
    const T* source = base + offsets[row];
    int column = 0;
    for (; column < whole; column += V::kLanes) visit(row, column, load<V>(source + column));
    for (; column < columns; column += V::kLanes) visit(row, column, gather<V>(source, column, rows));
  }
}

template <class V, class Visit>
FOVEAL_INLINE void for_each_vector(const Rows& rows, Visit visit) {
  with_cache_elements<V>(rows, [&](const auto* base) { for_each_vector<V>(base, rows, visit); });
}

template <class V>
void read_rows(const Rows& source, float* target) {
  const int64_t stride = padded<V>(source.columns);
  const auto keep = [=](int row, int column, Float<V> x) { store<V>(target + row * stride + column, x); };
  if (source.dtype == DType::boolean) {
    for_each_vector<V>(static_cast<const Flag*>(source.base), source, keep);
  } else {
    for_each_vector<V>(source, keep);
  }
}

template <class V>
void read_scaled_rows(const Rows& source, float factor, float* target) {
  const int64_t stride = padded<V>(source.columns);
  for_each_vector<V>(source,
                     [=](int row, int column, Float<V> x) { store<V>(target + row * stride + column, x * factor); });
}

template <class V>
void write_rows(const float* source, const float* factors, const Rows& target) {
  with_elements<V>(target, [&](auto* base) {
    const int whole = whole_columns<V>(target), columns = target.columns;
    const int64_t* const offsets = target.offsets;
    for (int row = 0, count = target.count; row < count; ++row) {
      const float* from = source + row * padded<V>(columns);
      auto* to = base + offsets[row];
      const float factor = factors[row];
      int column = 0;
      for (; column + kUnrolledColumns <= whole; column += kUnrolledColumns) {
        FOVEAL_UNROLL
        for (int at = 0; at < kUnrolledColumns; at += V::kLanes)
          store<V>(to + column + at, load<V>(from + column + at) * factor);
      }
      for (; column < whole; column += V::kLanes) store<V>(to + column, load<V>(from + column) * factor);
      for (; column < columns; column += V::kLanes) scatter<V>(to, column, target, load<V>(from + column) * factor);
    }
  });
}

/// Whether all the vectors that it has seen are finite. Zero times any other number is NaN.
template <class V>
class FiniteCheck {
 public:
  FOVEAL_INLINE void see(Float<V> x) { zeros_ |= as_bits<V>(x * 0.0f); }
  /// In their first lanes.
  FOVEAL_INLINE bool passed(int lanes = V::kLanes) const {
    return lane_sum<V>(lane_numbers<V>() < lanes ? as_float<V>(zeros_) : Float<V>{}) == 0;
  }

 private:
  Bits<V> zeros_{};
};

template <class V>
bool all_finite(const float* padded_rows, int64_t floats) {
  FiniteCheck<V> check;
  for (int64_t at = 0; at < floats; at += V::kLanes) check.see(load<V>(padded_rows + at));
  return check.passed();
}

/// pointer + stride. In an unrolled loop the compiler would keep a pointer for each step, and run out of registers.
template <class V, class T>
FOVEAL_INLINE T* advanced(T* pointer, int64_t stride) {
  asm("" : "+r"(pointer));
  return pointer + stride;
}

/// Works in whole tiles of kLanes by kLanes, so both sides need room for the rounded-up sizes.
template <class V>
void transpose(const float* source, int64_t source_stride, int rows, int columns, float* target,
               int64_t target_stride) {
  for (int row = 0; row < rows; row += V::kLanes) {
    for (int column = 0; column < columns; column += V::kLanes) {
      Float<V> tile[V::kLanes];
      const float* from = source + row * source_stride + column;
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i, from = advanced<V>(from, source_stride)) tile[i] = load<V>(from);
      V::transpose(tile);
      float* to = target + column * target_stride + row;
      FOVEAL_UNROLL
      for (int i = 0; i < V::kLanes; ++i, to = advanced<V>(to, target_stride)) store<V>(to, tile[i]);
    }
  }
}

template <class V>
FOVEAL_INLINE void clear(float* target, int64_t count) {
  __builtin_memset(target, 0, count * sizeof(float));
}

}  // namespace foveal::cpu
