// Reading, rotating and writing runs of heads.
#include "backends/cpu/tokens/heads.h"

#include <algorithm>
#include <functional>

#include "backends/cpu/common/addressing.h"

namespace foveal::cpu {

Rows HeadRun::rows(Offsets& offsets) const {
  for (int head = 0; head < count; ++head) offsets[head] = head * stride;
  Rows all = first;
  all.offsets = offsets.data();
  all.count = count;
  return all;
}

HeadRun HeadRun::moved_to(void* buffer, DType dtype, int64_t head_stride) const {
  HeadRun moved = {first, head_stride, count};
  moved.first.base = buffer;
  moved.first.column_stride = 1;
  moved.first.dtype = dtype;
  return moved;
}

Rows HeadRun::head(int index) const {
  Rows rows = first;
  rows.base = static_cast<char*>(rows.base) + index * stride * size_of(rows.dtype);
  return rows;
}

Rows row_at(const TensorView& view, int64_t offset) {
  static constexpr int64_t kOnlyRow = 0;
  const Strided array = {.data = view.data, .dtype = view.dtype, .column_stride = view.strides[view.rank - 1]};
  return rows_of(array, offset, &kOnlyRow, 1, view.shape[view.rank - 1]);
}

int64_t elements_per_token(const TokenProblem& problem) {
  int64_t elements = 0;
  for (const HeadStream& stream : problem.streams) elements += stream.heads() * stream.dim();
  return elements;
}

HeadBuffers::HeadBuffers(const TokenProblem& problem, const Kernels& kernels)
    : problem_(problem),
      kernels_(kernels),
      weights_(problem.streams.size()),
      scratch_([this](Arena& arena) { allocate(arena); }) {
  for (size_t index = 0; index < weights_.size(); ++index) {
    const HeadStream& stream = problem.streams[index];
    if (!stream.weight) continue;
    read(row_at(*stream.weight, 0), weights_[index]);
    std::for_each_n(weights_[index], stream.dim(), [&](float& each) { each += problem.weight_offset; });
  }
}

void HeadBuffers::allocate(Arena& arena) {
  int64_t columns = 0;
  for (const HeadStream& stream : problem_.streams) columns = std::max(columns, padded_columns(stream.dim()));
  arena.take(cos_, columns);
  arena.take(sin_, columns);
  for (float*& weight : weights_) arena.take(weight, columns);
  for (float*& buffer : buffers_) arena.take(buffer, HeadRun::kMaxHeads * columns + kMaxLanes);
}

void HeadBuffers::start_token(int64_t token) {
  token_ = token;
  if (!problem_.tables || problem_.pairs() == 0) return;
  const int axes = problem_.token_axes();
  const auto& positions = problem_.positions;
  const int64_t position = positions ? index_at(*positions, token_offset(*positions, axes, token))
                                     : token % problem_.leader().shape[axes - 1];
  const auto& [cos, sin] = *problem_.tables;
  read(row_at(cos, position * cos.strides[0]), cos_);
  read(row_at(sin, position * sin.strides[0]), sin_);
  if (problem_.transposed) std::transform(sin_, sin_ + problem_.pairs(), sin_, std::negate());
  if (problem_.pairing != Pairing::interleaved) return;
  // Gives both columns of each pair an entry; see Angles.
  for (int64_t pair = problem_.pairs() - 1; pair >= 0; --pair) {
    cos_[2 * pair] = cos_[2 * pair + 1] = cos_[pair];
    sin_[2 * pair + 1] = -sin_[pair];
    sin_[2 * pair] = sin_[pair];
  }
}

HeadRun HeadBuffers::run(const TensorView& view, int64_t first) const {
  const int axis = view.rank - 2;
  return {row_at(view, token_offset(view, axis, token_) + first * view.strides[axis]), view.strides[axis],
          static_cast<int>(std::min<int64_t>(HeadRun::kMaxHeads, view.shape[axis] - first))};
}

void HeadRun::prefetch(int64_t distance) const {
  if (first.column_stride != 1) return;
  const int64_t size = size_of(first.dtype);
  for (int index = 0; index < count; ++index) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(first.base) + (distance + index * stride) * size;
    for (int64_t at = 0; at < first.columns * size; at += kCacheLine)
      __builtin_prefetch(reinterpret_cast<void*>(start + at), 0, kIntoL2);
  }
}

FloatRows HeadBuffers::read(const HeadRun& run, float* rows) const {
  HeadRun::Offsets offsets;
  kernels_.read_rows(run.rows(offsets), rows);
  return {rows, run.count, run.first.columns};
}

void HeadBuffers::write(const float* rows, const HeadRun& run) const {
  std::array<float, HeadRun::kMaxHeads> ones;
  ones.fill(1);
  HeadRun::Offsets offsets;
  kernels_.write_rows(rows, ones.data(), run.rows(offsets));
}

void HeadBuffers::rotate(const FloatRows& rows, const HeadStream& stream) const {
  if (!stream.rotates) return;
  const auto pairs = static_cast<int>(problem_.pairs()), distance = static_cast<int>(problem_.span(stream));
  kernels_.rotate_rows(rows, {cos_, sin_, distance == 0 ? 2 * pairs : pairs, distance});
}

}  // namespace foveal::cpu
