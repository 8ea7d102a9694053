// What the kernels ask of a vector type V, and the helpers that follow from it. Each file in simd/ defines one V:
//
//   kLanes, kRegisters
//   Float, Int, Bits   vectors of float, int32_t and uint32_t, with the compiler's operators
//   splat(x), fma(a, b, c)
//   max(a, b)          NaN if b is NaN; likewise min(a, b)
//   sqrt(x)
//   lane_bits(x)       a bit for each lane of a comparison's result
//   widen(p)           kLanes Half or BFloat as floats, or kLanes Flag as integers
//   extend(p)          optional: kLanes signed bytes as 16-bit integers
//   copy_first(p, n, to)   optional: n elements, and zeros up to kLanes, without reading past them
//   load_pieces(p, stride)   with more than 4 lanes: a vector of 16-byte pieces that lie `stride` elements apart
//   narrow(p, x)       stores floats as Half, or the low halves of Bits as BFloat
//   transpose(x)       of kLanes vectors, in place
//   sum4(x, p)         stores the horizontal sums of four vectors
//   fraction, above_floor, scale   optional: the two ends of exp2 in one instruction each; see simd/avx512.h
//   dot, pair, and more   optional: bfloat16 dot products and their operands; see simd/avx512_bf16.h
//
// Every function in this folder is a template over V, even where it makes no use of it, and calls nothing inline from
// outside. V is local to its file, so no code built for one instruction set can be linked into another's path.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/interface.h"

#define FOVEAL_INLINE [[gnu::always_inline]] inline
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")

namespace foveal::cpu {

// The elements of tensors in memory. Flag is a boolean.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};
enum class E4m3 : uint8_t {};
enum class E5m2 : uint8_t {};
enum class Flag : uint8_t {};

template <class T>
concept Word = std::is_same_v<T, float> || std::is_same_v<T, int32_t> || std::is_same_v<T, uint32_t>;
template <class T>
concept Float16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat>;
template <class T>
concept Fp8 = std::is_same_v<T, E4m3> || std::is_same_v<T, E5m2>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V>
using Float = typename V::Float;
template <class V>
using Int = typename V::Int;
template <class V>
using Bits = typename V::Bits;

/// Not std::min, which is an inline function from outside.
template <class V>
constexpr int min(int a, int b) {
  return a < b ? a : b;
}

template <class V>
constexpr int max(int a, int b) {
  return a > b ? a : b;
}

/// The stride of padded rows with this many columns.
template <class V>
constexpr int64_t padded(int columns) {
  return (columns + kMaxLanes - 1) & -kMaxLanes;
}

/// The stride of the decode kernel's rows of scores. It is an odd number of cache lines, since it writes to all in
/// turn.
template <class V>
constexpr int64_t score_stride(int keys) {
  return padded<V>(keys) | kMaxLanes;
}

template <class V>
FOVEAL_INLINE Float<V> as_float(Bits<V> bits) {
  return __builtin_bit_cast(Float<V>, bits);
}

template <class V>
FOVEAL_INLINE Bits<V> as_bits(Float<V> x) {
  return __builtin_bit_cast(Bits<V>, x);
}

template <class V>
FOVEAL_INLINE Float<V> real(Int<V> x) {
  return __builtin_convertvector(x, Float<V>);
}

template <class V>
FOVEAL_INLINE Float<V> magnitude(Float<V> x) {
  return as_float<V>(as_bits<V>(x) & 0x7fffffffU);
}

/// Keeps a vector in a register, where on x86 the compiler would load it again for each use.
template <class V>
FOVEAL_INLINE Float<V> in_register(Float<V> x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

template <class V>
FOVEAL_INLINE Int<V> lane_numbers() {
  Int<V> numbers{};
  FOVEAL_UNROLL
  for (int lane = 0; lane < V::kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class T, int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(kLanes * sizeof(T))]] = T;
};

template <class V, Word T>
using Words =
    std::conditional_t<std::is_same_v<T, float>, Float<V>, std::conditional_t<std::is_signed_v<T>, Int<V>, Bits<V>>>;

template <class V, Word T>
FOVEAL_INLINE Words<V, T> load(const T* source) {
  Words<V, T> x;
  __builtin_memcpy(&x, source, sizeof x);
  return x;
}

template <class V, Float16 T>
FOVEAL_INLINE Float<V> load(const T* source) {
  return V::widen(source);
}

/// Turns fp8 codes into the bits of float16. `bits` is a vector of uint16_t, each with a code sign-extended.
/// The fields only move, so e4m3, whose exponent is shorter, comes out kE4m3Factor times too small. It works in place
/// because GCC makes extra copies of a returned vector.
template <class V, Fp8 T, class Halves>
FOVEAL_INLINE void fp8_to_half_bits(Halves& bits) {
  if constexpr (std::is_same_v<T, E5m2>) {
    bits <<= 8;
  } else {
    bits <<= 7;
    bits &= 0xbf80;
    bits |= (bits + 0x80) & 0x4000;  // Only NaN carries into the exponent's top bit.
  }
}

template <class V, Fp8 T>
FOVEAL_INLINE Float<V> load(const T* source) {
  using Halves = typename VectorOf<uint16_t, V::kLanes>::Type;
  Halves bits;
  if constexpr (requires { V::extend(source); }) {
    bits = __builtin_bit_cast(Halves, V::extend(source));  // On x86, GCC would convert each half by itself.
  } else {
    typename VectorOf<int8_t, V::kLanes>::Type codes;
    __builtin_memcpy(&codes, source, sizeof codes);
    bits = __builtin_convertvector(codes, Halves);
  }
  fp8_to_half_bits<V, T>(bits);
  Half halves[V::kLanes];
  __builtin_memcpy(halves, &bits, sizeof bits);
  return V::widen(halves);
}

/// A boolean mask as an additive one: 0 or -inf.
template <class V>
FOVEAL_INLINE Float<V> load(const Flag* source) {
  return V::widen(source) == 0 ? V::splat(-kInfinity) : Float<V>{};
}

template <class V, Word T>
FOVEAL_INLINE void store(T* target, Words<V, T> x) {
  __builtin_memcpy(target, &x, sizeof x);
}

template <class V>
FOVEAL_INLINE void store(Half* target, Float<V> x) {
  V::narrow(target, x);
}

template <class V>
FOVEAL_INLINE void store(BFloat* target, Float<V> x) {
  if constexpr (requires { V::store_rounded(target, x); }) return V::store_rounded(target, x);
  const Bits<V> bits = as_bits<V>(x), high = bits >> 16;
  const Bits<V> nearest_even = (bits + 0x7fffU + (high & 1U)) >> 16;
  // Rounding could carry a NaN's payload into its exponent and sign.
  V::narrow(target, magnitude<V>(x) <= kInfinity ? nearest_even : high | 0x40U);
}

/// Lane l gets lane l ^ kDistance.
template <class V, int kDistance, int... kLane>
FOVEAL_INLINE Float<V> swap_lanes(Float<V> x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Float<V>{x[kLane ^ kDistance]...};
}

template <class V, int kDistance>
FOVEAL_INLINE Float<V> swap_lanes(Float<V> x) {
  return swap_lanes<V, kDistance>(x, std::make_integer_sequence<int, V::kLanes>());
}

/// The largest lane, in every lane. A NaN may be passed over.
template <class V, int kDistance = V::kLanes / 2>
FOVEAL_INLINE Float<V> lane_max(Float<V> x) {
  x = V::max(x, swap_lanes<V, kDistance>(x));
  if constexpr (kDistance > 1) return lane_max<V, kDistance / 2>(x);
  return x;
}

template <class V>
FOVEAL_INLINE float lane_sum(Float<V> x) {
  const Float<V> vectors[4] = {x, x, x, x};
  float sums[4];
  V::sum4(vectors, sums);
  return sums[0];
}

}  // namespace foveal::cpu
