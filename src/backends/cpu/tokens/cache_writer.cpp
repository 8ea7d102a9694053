#include "backends/cpu/tokens/cache_writer.h"

#include <cstring>

#include "backends/cpu/common/addressing.h"

namespace foveal::cpu {
namespace {

template <class Element>
void copy_strided(const char* from, int64_t from_stride, char* to, int64_t to_stride, int64_t count) {
  constexpr int64_t kSize = sizeof(Element);
  for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
}

/// Copies a head's bits into the groups of a cache, from element `offset` on.
void copy_head(const Rows& head, const TensorView& cache, int64_t offset) {
  constexpr int64_t kUsualGroup = 16;  // bytes, in the split layout. A known size spares each group a call.
  const int64_t size = size_of(cache.dtype), count = cache.shape[4], stride = cache.strides[4];
  const auto copy = size == 1 ? copy_strided<uint8_t> : size == 2 ? copy_strided<uint16_t> : copy_strided<uint32_t>;
  for (int64_t group = 0; group < cache.shape[3]; ++group) {
    const char* from = static_cast<const char*>(head.base) + group * count * head.column_stride * size;
    char* to = static_cast<char*>(cache.data) + (offset + group * cache.strides[3]) * size;
    if (head.column_stride != 1 || stride != 1) {
      copy(from, head.column_stride, to, stride, count);
    } else if (count * size == kUsualGroup) {
      std::memcpy(to, from, kUsualGroup);
    } else {
      std::memcpy(to, from, count * size);
    }
  }
}

}  // namespace

HeadRun CacheWriter::as_fp8(const HeadRun& run, const PagedCache& cache, int64_t first) const {
  static_assert(HeadRun::kMaxHeads <= kMaxLanes);
  std::array<float, kMaxLanes> scales;
  scales.fill(cache.scale);
  if (cache.scales) {
    Rows given = row_at(*cache.scales, first * cache.scales->strides[0]);
    given.columns = run.count;
    heads_.read(given, scales.data());
  }
  const auto encode = cache.format == Format::fp8_e4m3 ? kernels_.encode.e4m3 : kernels_.encode.e5m2;
  encode(heads_.read(run, floats_), scales.data(), codes_);
  return run.moved_to(codes_, cache.view.dtype, padded_columns(run.first.columns));
}

void CacheWriter::store(const HeadRun& run, const PagedCache& cache, int64_t slot, int64_t first) const {
  const TensorView& view = cache.view;
  const int64_t offset =
      slot / cache.page() * view.strides[0] + slot % cache.page() * view.strides[1] + first * view.strides[2];
  if (is_integer(cache.format)) {
    HeadRun::Offsets offsets;
    Rows target = HeadRun{row_at(view, offset), view.strides[2], run.count}.rows(offsets);
    target.integers = static_cast<uint8_t>(cache.format);
    kernels_.encode.integers(heads_.read(run, floats_), target);
    return;
  }
  const HeadRun source = is_fp8(cache.format) ? as_fp8(run, cache, first) : run;
  for (int head = 0; head < run.count; ++head) copy_head(source.head(head), view, offset + head * view.strides[2]);
}

}  // namespace foveal::cpu
