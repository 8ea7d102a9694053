#include "backends/cuda/common/sum_parts.h"

#include "backends/cuda/common/kernels/backward/params.h"
#include "backends/cuda/common/to_abi.h"
#include "problem/layout.h"

namespace foveal::cuda {

Parts::Parts(Call& call, const ClearProblem& result, int64_t count) : result_(result), count_(count) {
  if (count == 0) return;
  const int64_t columns = round_up(result.columns, 4);
  stride_ = result.batch * result.rows * result.heads * columns;
  first_ = contiguous(call.scratch<float>(count * stride_), DType::float32, result.batch, result.rows, result.heads,
                      columns);
}

void Parts::clear_first(Call& call) const {
  clear(call, {result_.device, first_, result_.batch, result_.rows, result_.heads, result_.columns});
}

void Parts::sum(const Call& call) const {
  constexpr int64_t kVector = 8;
  const uint64_t vectors = result_.batch * result_.rows * result_.heads * ceil_div(result_.columns, kVector);
  const abi::SumParams params = {.parts = to_abi(first_),
                                 .result = to_abi(result_.array),
                                 .part_stride = stride_,
                                 .vectors = vectors,
                                 .count = static_cast<abi::u32>(count_),
                                 .rows = static_cast<abi::u32>(result_.rows),
                                 .heads = static_cast<abi::u32>(result_.heads),
                                 .columns = static_cast<abi::u32>(result_.columns)};
  runtime::Defines defines;
  defines.add("OUTPUT", params.result.dtype);
  static const runtime::Source source = embedded_source("backends/cuda/common/kernels/backward/sum_parts.cu");
  call.launch(
      call.compile(source, defines)->kernel("sum_parts"),
      {.groups = {ceil_div<uint64_t>(vectors, abi::kSumThreads)}, .group_size = {abi::kSumThreads}, .overlaps = true},
      params);
}

void clear(Call& call, const ClearProblem& array) {
  if (array.batch * array.rows * array.heads * array.columns > 0) Parts(call, array, 0).sum(call);
}

}  // namespace foveal::cuda
