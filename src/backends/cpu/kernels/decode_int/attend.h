// The decode kernel on the codes of an int8 or int4 cache, put together from a product for each format.
#pragma once

#include "backends/cpu/kernels/decode/attend.h"

namespace foveal::cpu {

/// See FloatProducts. The values have a format of their own. The products' vector type W may be narrower than V.
template <class V, class W, class Keys, class Int8Values, class Int4Values>
struct IntegerProducts {
  static void multiply_qk(const StreamedRows<V>& keys, const float* const* queries, int rows, float* scores) {
    Keys::multiply_qk(__builtin_bit_cast(StreamedRows<W>, keys), queries, rows, scores);
  }

  static void multiply_pv(const StreamedRows<V>& values, const float* p, int rows, float* pv) {
    const auto multiply = values.integers == gpu::kInt8Rows ? Int8Values::multiply_pv : Int4Values::multiply_pv;
    multiply(__builtin_bit_cast(StreamedRows<W>, values), p, rows, pv);
  }

  static constexpr AttentionKernel kKernel = {.pack_queries = Keys::pack_queries,
                                              .attend = Decode<V, IntegerProducts>::attend,
                                              .unpack_acc = Decode<V, IntegerProducts>::unpack_acc};
};

template <class V, class W, class Int8Keys, class Int4Keys, class Int8Values, class Int4Values>
constexpr IntegerDecodeKernels kIntegerDecode = {IntegerProducts<V, W, Int8Keys, Int8Values, Int4Values>::kKernel,
                                                 IntegerProducts<V, W, Int4Keys, Int8Values, Int4Values>::kKernel};

}  // namespace foveal::cpu
