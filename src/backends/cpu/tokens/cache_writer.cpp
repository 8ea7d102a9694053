#include "backends/cpu/tokens/cache_writer.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/common/addressing.h"
#include "backends/cpu/tokens/slot_copy.h"

namespace foveal::cpu {
namespace {

int64_t slot_offset(const PagedCache& cache, int64_t slot) {
  return slot / cache.page() * cache.view.strides[0] + slot % cache.page() * cache.view.strides[1];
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
  const int64_t offset = slot_offset(cache, slot) + first * view.strides[2];
  if (is_integer(cache.format)) {
    HeadRun::Offsets offsets;
    Rows target = HeadRun{row_at(view, offset), view.strides[2], run.count}.rows(offsets);
    target.integers = static_cast<uint8_t>(cache.format);
    kernels_.encode.integers(heads_.read(run, floats_), target);
    return;
  }
  const HeadRun source = is_fp8(cache.format) ? as_fp8(run, cache, first) : run;
  const int64_t dim = source.first.columns, size = size_of(view.dtype);
  if (source.first.column_stride == 1 && source.stride == dim && view.shape[4] == dim && view.strides[4] == 1 &&
      view.strides[2] == dim) {
    // One long copy is faster than one for each head.
    std::memcpy(static_cast<char*>(view.data) + offset * size, source.first.base, run.count * dim * size);
    return;
  }
  for (int head = 0; head < run.count; ++head) copy_to_slots(source.head(head), view, offset + head * view.strides[2]);
}

bool SlotRun::takes(const HeadStream& stream) {
  if (stream.to || !stream.cache || stream.rotates) return false;
  const PagedCache& cache = *stream.cache;
  return !is_fp8(cache.format) && !is_integer(cache.format) && cache.view.strides[1] < stream.dim();
}

void SlotRun::add(int64_t token, int64_t slot) {
  if (count_ == kMaxTokens || slot != first_slot_ + count_ || starts_page(slot)) flush();
  if (count_ == 0) first_slot_ = slot;
  tokens_[count_++] = token;
  if (count_ > 1) prefetch_share(slot);
}

/// A run that has begun is likely to fill its page, so each token prefetches an equal share of that.
void SlotRun::prefetch_share(int64_t slot) const {
  for (const HeadStream& stream : problem_.streams) {
    if (!takes(stream)) continue;
    const PagedCache& cache = *stream.cache;
    Rows share = row_at(cache.view, slot / cache.page() * cache.view.strides[0]);
    share.columns = static_cast<int>(stream.dim());
    share.column_stride = 1;
    HeadRun{share, cache.view.strides[2], static_cast<int>(stream.heads())}.prefetch(slot % cache.page() *
                                                                                     stream.dim());
  }
}

bool SlotRun::starts_page(int64_t slot) const {
  return std::ranges::any_of(problem_.streams,
                             [&](const HeadStream& each) { return takes(each) && slot % each.cache->page() == 0; });
}

void SlotRun::flush() {
  if (count_ == 0) return;
  for (const HeadStream& stream : problem_.streams) {
    if (!takes(stream)) continue;
    const TensorView &from = stream.from, &cache = stream.cache->view;
    const int head_axis = from.rank - 2;
    std::array<int64_t, kMaxTokens> offsets;
    for (int i = 0; i < count_; ++i) offsets[i] = token_offset(from, head_axis, tokens_[i]);
    const int64_t offset = slot_offset(*stream.cache, first_slot_);
    for (int64_t head = 0; head < stream.heads(); ++head) {
      Rows tokens = row_at(from, head * from.strides[head_axis]);
      tokens.offsets = offsets.data();
      tokens.count = count_;
      copy_to_slots(tokens, cache, offset + head * cache.strides[2]);
    }
  }
  count_ = 0;
}

}  // namespace foveal::cpu
