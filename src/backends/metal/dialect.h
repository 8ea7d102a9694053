// Metal's spelling of what the kernels in src/backends/gpu_common/kernels use. CUDA has a file of the same name.
#pragma once

#include "backends/metal/common/kernels/prelude.h"
// After the prelude, since it needs Metal's atomics.
#include "fault_params.h"

#define FV_KERNEL [[kernel]]
#define FV_KERNEL_PARAMS(Type) constant Type&
#define FV_PARAMS(Type) constant Type&
#define FV_AT(index) [[buffer(index)]]
#define FV_DEVICE device
#define FV_THREAD thread
#define FV_FAULT device Fault*

// A kernel's parameters end in FV_PLACE, which gives it the number of its group and of its thread in the group.
#define FV_PLACE , uint own_group [[threadgroup_position_in_grid]], uint own_index [[thread_index_in_threadgroup]]
#define FV_GROUP own_group
#define FV_INDEX own_index

// copy_blocks takes a cache in each of the buffer indices that are left, kMetalCaches in all.
#define FV_SEVEN(f, a, b, c, d, e, g, h) f(a), f(b), f(c), f(d), f(e), f(g), f(h)
#define FV_CACHES(f)                                                                                                  \
  FV_SEVEN(f, 3, 4, 5, 6, 7, 8, 9), FV_SEVEN(f, 10, 11, 12, 13, 14, 15, 16), FV_SEVEN(f, 17, 18, 19, 20, 21, 22, 23), \
      FV_SEVEN(f, 24, 25, 26, 27, 28, 29, 30)
#define FV_CACHE_NAME(index) cache##index
#define FV_CACHE_PARAM(index) device uchar* cache##index [[buffer(index)]]
#define FV_CACHE_PARAMS FV_CACHES(FV_CACHE_PARAM)
#define FV_LIST_CACHES(name) device uchar* name[kMetalCaches] = {FV_CACHES(FV_CACHE_NAME)}

FV_INLINE uint bits_of(float x) { return as_type<uint>(x); }
FV_INLINE float float_of(uint bits) { return as_type<float>(bits); }
FV_INLINE float widen_half(uint bits) { return float(as_type<half>(ushort(bits))); }
template <int DTYPE>
FV_INLINE uint round_pair(float low, float high) {
  if (DTYPE == kFloat16) return uint(as_type<ushort>(half(low))) | uint(as_type<ushort>(half(high))) << 16;
  return uint(as_type<ushort>(bfloat(low))) | uint(as_type<ushort>(bfloat(high))) << 16;
}

FV_INLINE float multiply_add(float a, float b, float c) { return fma(a, b, c); }
FV_INLINE float quotient(float a, float b) { return precise::divide(a, b); }
FV_INLINE float inverse_root(float x) { return precise::rsqrt(x); }
FV_INLINE float swap_lanes(float x, int bits) { return simd_shuffle_xor(x, ushort(bits)); }

FV_INLINE uint load_word(device AtomicWord* at) { return atomic_load_explicit(at, memory_order_relaxed); }
FV_INLINE void store_word(device AtomicWord* at, uint word) { atomic_store_explicit(at, word, memory_order_relaxed); }
// Waits for the group's threads, and for what they have written to device memory.
FV_INLINE void device_barrier() { threadgroup_barrier(mem_flags::mem_device); }

// Metal stores only 32 bits atomically, so the first thread claims the entry, and gives it a header once it is filled.
FV_INLINE void store_fault(device Fault* faults, uint index, uint header, uint place, long value) {
  device Fault& fault = faults[index];
  if (atomic_fetch_or_explicit(&fault.header, 1u << kClaimedBit, memory_order_relaxed) != 0) return;
  store_word(&fault.place, place);
  store_word(&fault.low, uint(value));
  store_word(&fault.high, uint(value >> 32));
  store_word(&fault.header, header);
  store_word(&faults[0].header, header);
}
