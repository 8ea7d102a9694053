// Element types, arithmetic and shared memory, for every kernel. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "backends/cuda/common/kernels/params.h"

using namespace foveal::cuda::abi;
using u8 = unsigned char;
using u16 = unsigned short;

#define FV_INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

FV_INLINE constexpr int size_of(int dtype) { return dtype == kFloat32 ? 4 : dtype == kBoolean ? 1 : 2; }
FV_INLINE constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }

// ---- Arithmetic ----

FV_INLINE float infinity() { return __int_as_float(0x7f800000); }
FV_INLINE float not_a_number() { return __int_as_float(0x7fffffff); }

#define FV_UNARY(name, instruction)        \
  FV_INLINE float name(float x) {          \
    asm(instruction " %0, %0;" : "+f"(x)); \
    return x;                              \
  }
FV_UNARY(fast_exp2, "ex2.approx.ftz.f32")
FV_UNARY(fast_log2, "lg2.approx.ftz.f32")
FV_UNARY(fast_rcp, "rcp.approx.ftz.f32")
FV_UNARY(fast_tanh, "tanh.approx.f32")

// Two floats rounded to a 16-bit type. `low` lands at the lower address.
template <int DTYPE>
FV_INLINE u32 pack(float low, float high) {
  u32 pair;
  if (DTYPE == kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The float in the low bits of a word.
template <int DTYPE>
FV_INLINE float widen(u32 bits) {
  if (DTYPE != kFloat16) return __uint_as_float(DTYPE == kBfloat16 ? bits << 16 : bits);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

FV_INLINE void unpack_floats(float* four, int4 words) {
  four[0] = __int_as_float(words.x);
  four[1] = __int_as_float(words.y);
  four[2] = __int_as_float(words.z);
  four[3] = __int_as_float(words.w);
}

// ---- Warps ----

// Tells the compiler that x is the same in all lanes, so that it may live in a uniform register.
FV_INLINE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }
FV_INLINE u64 uniform_bits(u64 x) { return __shfl_sync(ALL_LANES, x, 0); }
FV_INLINE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

// ---- Tiles in registers ----

// A thread's part of an MMA row tile, which has 16 rows and is held by one warp, for mma.sync and wgmma alike. Element
// i is at row lane / 4 + 8 * row_of(i), and at column first_column() + column_of(i).
template <int COLUMNS>
using Accumulator = float[COLUMNS / 2];

// The same tile in 16-bit pairs, as the left operand of a product: a fragment for each slice of 16 columns.
template <int COLUMNS>
using OperandA = u32[COLUMNS / 16][4];

// The pair that holds element i.
template <int SLICES>
FV_INLINE u32& pair_at(u32 (&operand)[SLICES][4], int i) {
  return operand[i / 8][i / 2 % 4];
}

FV_INLINE constexpr int row_of(int i) { return i / 2 % 2; }
FV_INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
FV_INLINE int first_column() { return threadIdx.x % 4 * 2; }

// A `Block` of columns is given by where it starts. One whose columns are scattered (chosen/block.cuh) says for each
// element where a block of neighbours would have to start, for the element to be in the same column.
FV_INLINE int start_for(int block, int /*i*/) { return block; }

// Reductions over the four lanes that share an accumulator row.
FV_INLINE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}
FV_INLINE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

// ---- Programmatic dependent launch; see runtime::Launch ----

// What that kernel wrote must not be read with __ldg, which the compiler may move ahead of this.
FV_INLINE void await_earlier_kernel() {
  if (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" ::: "memory");
}
FV_INLINE void admit_next_kernel() {
  if (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

// ---- Global memory ----

template <int DTYPE>
FV_INLINE char* address_of(const Array& array, u32 batch, u32 row, u32 head) {
  const i64 offset = batch * array.batch_stride + row * array.row_stride + head * array.head_stride;
  return static_cast<char*>(array.data) + offset * size_of(DTYPE);
}

FV_INLINE float* float_at(const Array& array, u32 batch, u32 row, u32 head) {
  return reinterpret_cast<float*>(address_of<kFloat32>(array, batch, row, head));
}

template <int DTYPE>
FV_INLINE u32 load_bits(const char* at) {
  if (size_of(DTYPE) == 1) return __ldg(reinterpret_cast<const u8*>(at));
  if (size_of(DTYPE) == 2) return __ldg(reinterpret_cast<const u16*>(at));
  return __ldg(reinterpret_cast<const u32*>(at));
}

template <int DTYPE>
FV_INLINE void store_float(char* at, float value) {
  if (DTYPE == kFloat32) {
    *reinterpret_cast<float*>(at) = value;
  } else {
    *reinterpret_cast<u16*>(at) = pack<DTYPE>(value, 0);
  }
}

// A number for each head, in whichever floating type the caller has.
FV_INLINE float load_per_head(const Array& array, u32 batch, u32 head) {
  if (array.dtype == kFloat32) return widen<kFloat32>(load_bits<kFloat32>(address_of<kFloat32>(array, batch, 0, head)));
  const u32 bits = load_bits<kFloat16>(address_of<kFloat16>(array, batch, 0, head));
  return array.dtype == kFloat16 ? widen<kFloat16>(bits) : widen<kBfloat16>(bits);
}

// An array spilled on purpose: it stays in local memory, out of the main loop's registers. Were it only volatile, or
// were its index known at compile time, ptxas would bring it back.
template <int N>
struct Spilled {
  float values[N];

  FV_INLINE float* get() { return values + (gridDim.z - 1); }  // 0, as long as the grid has one layer
};

// ---- Shared memory ----

FV_INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

FV_INLINE void store_shared(u32 at, int4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}
FV_INLINE int4 load_shared(u32 at) {
  int4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(at)
               : "memory");
  return v;
}

FV_INLINE void store_word(u32 at, u32 word) { asm volatile("st.shared.b32 [%0], %1;" ::"r"(at), "r"(word) : "memory"); }
FV_INLINE u32 load_word(u32 at) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(at) : "memory");
  return word;
}

// Four matrices of 8 rows of 16 bytes. Lane l gives the address of row l % 8 of matrix l / 8.
FV_INLINE void load_fragment(u32 (&r)[4], u32 at) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(at)
               : "memory");
}
