// The integer decode kernel for vectors of up to 8 lanes, with both products in integers. In a *dot product* here, each
// lane sums four codes times four numbers. Those have 16 bits against int8, as two *wide words*, and 8 bits against
// int4. Beyond what sections.h and peaks.h list, V has:
//
//   nearest(x)
//   wide_words(x), low_bytes(x)   each four lanes' numbers as two words or as one, in the first of those lanes
//   wide_codes<part>(codes)       what goes with wide word `part`
//   dot_wide(codes, words, sum)   for one part; join_wide(first, second) gives the whole from both sums
//   dot_small(a, b, sum)          of bytes, where those of one operand are within 15. `a` is unsigned if kMixedSigns.
//                                 A sum begins as start_small(n), takes 16 products of unsigned bytes or 32 of signed
//                                 ones, and is read by finish_small(sum).
//   interleave_bytes(x)           of four vectors: in each 16 bytes, word j of x[i] gets byte 4 i + j of all four
//   levels(codes, flip, vector)   that vector of an int4 group as bytes 2 code - 15, negated if `flip` is -1
#pragma once

#include "backends/cpu/kernels/decode_int/attend.h"
#include "backends/cpu/kernels/decode_int/byte_keys.h"
#include "backends/cpu/kernels/decode_int/byte_values.h"

namespace foveal::cpu {

template <class V, class W = V>
constexpr IntegerDecodeKernels kByteDecode =
    kIntegerDecode<V, W, ByteKeys<W, gpu::kInt8Rows>, ByteKeys<W, gpu::kInt4Rows>, ByteValues<W, gpu::kInt8Rows>,
                   ByteValues<W, gpu::kInt4Rows>>;

}  // namespace foveal::cpu
