// Quantising heads for an fp8, int8 or int4 cache.
//
// The arithmetic is the scalar code in problem/, which the GPUs compile too. Here it runs in loops with one element or
// one group in each lane, which the compiler vectorises.
#pragma once

#include "backends/cpu/kernels/integer_rows.h"
#include "problem/fp8.h"
#include "problem/integer_codes.h"

namespace foveal::cpu {

template <class V, int kMantissa>
void encode_fp8(const FloatRows& heads, const float* scales, uint8_t* __restrict codes) {
  const int64_t stride = padded<V>(heads.columns);
  for (int head = 0; head < heads.count; ++head) {
    const float scale = scales[head];
    for (int64_t at = head * stride; at < (head + 1) * stride; ++at)
      codes[at] = static_cast<uint8_t>(gpu::encode_fp8<kMantissa>(heads.first[at] / scale));
  }
}

/// Collects whole sections until their groups fill the lanes, and then encodes them all.
template <class V>
class IntegerEncoder {
 public:
  static void encode(const FloatRows& heads, const Rows& target) {
    IntegerEncoder encoder(target.integers);
    const int groups = gpu::count_groups(heads.columns), stride = padded<V>(heads.columns);
    for (int head = 0; head < heads.count; ++head) {
      for (int first = 0; first < groups; first += gpu::kSectionGroups) {
        encoder.add({.source = heads.first + int64_t{head} * stride + first * kGroup,
                     .target = static_cast<uint8_t*>(target.base) + target.offsets[head] +
                               gpu::codes_at(target.integers, first),
                     .columns = stride - first * kGroup,
                     .groups = min<V>(groups - first, gpu::kSectionGroups)});
      }
    }
    encoder.flush();
  }

 private:
  static constexpr int kLanes = V::kLanes;

  struct Section {
    const float* source;
    uint8_t* target;
    int columns, groups;  ///< `columns` may be read from `source`.
  };

  explicit IntegerEncoder(int format) : format_(format) {}

  void add(const Section& section) {
    if (groups_ + section.groups > kLanes) flush();
    sections_[count_++] = section;
    groups_ += section.groups;
  }

  void flush() {
    load_columns();
    rotate();
    if (format_ == gpu::kInt8Rows) {
      encode_int8();
      store_codes<gpu::kInt8Rows>();
    } else {
      encode_int4();
      store_codes<gpu::kInt4Rows>();
    }
    count_ = groups_ = 0;
  }

  /// Calls visit(section, lane of its first group).
  template <class Visit>
  FOVEAL_INLINE void for_each_section(const Visit& visit) const {
    for (int i = 0, lane = 0; i < count_; lane += sections_[i++].groups) visit(sections_[i], lane);
  }

  void load_columns() {
    alignas(kCacheLine) float groups[kLanes][kGroup];
    for_each_section([&](const Section& section, int lane) {
      for (int at = 0; at < section.groups * kGroup; at += kLanes) {
        store<V>(&groups[lane + at / kGroup][at % kGroup],
                 at < section.columns ? load<V>(section.source + at) : Float<V>{});
      }
    });
    if (groups_ < kLanes) clear<V>(groups[groups_], (kLanes - groups_) * kGroup);
    transpose<V>(groups[0], kGroup, kLanes, kGroup, columns_[0], kLanes);
  }

  void rotate() {
    for (int lane = 0; lane < kLanes; ++lane) {
      float x[kGroup];
      FV_UNROLL
      for (int i = 0; i < kGroup; ++i) x[i] = columns_[i][lane];
      const gpu::RotatedGroup group = gpu::rotate_group(x);
      FV_UNROLL
      for (int i = 0; i < kGroup; ++i) columns_[i][lane] = group.y[i];
      unit_[lane] = group.unit;
      loudest_[lane] = group.loudest;
      finite_[lane] = group.finite;
    }
  }

  FOVEAL_INLINE gpu::RotatedGroup rotated(int lane) const {
    gpu::RotatedGroup group = {{}, unit_[lane], loudest_[lane], finite_[lane] != 0};
    FV_UNROLL
    for (int i = 0; i < kGroup; ++i) group.y[i] = columns_[i][lane];
    return group;
  }

  FOVEAL_INLINE void keep(const gpu::GroupCodes& codes, int lane) {
    FV_UNROLL
    for (int i = 0; i < kWords; ++i) words_[i][lane] = codes.words[i];
    scales_[lane] = codes.scale;
  }

  void encode_int8() {
    for (int lane = 0; lane < kLanes; ++lane) scales_[lane] = gpu::int8_scale(rotated(lane));
    for_each_section([&](const Section& section, int lane) {
      uint32_t greatest = 0;
      for (int i = lane; i < lane + section.groups; ++i) greatest = scales_[i] > greatest ? scales_[i] : greatest;
      for (int i = lane; i < lane + section.groups; ++i) scales_[i] = greatest;
    });
    for (int lane = 0; lane < kLanes; ++lane) keep(gpu::encode_int8(rotated(lane), scales_[lane]), lane);
  }

  void encode_int4() {
    for (int lane = 0; lane < kLanes; ++lane) keep(gpu::encode_int4(rotated(lane)), lane);
  }

  template <int kFormat>
  void store_codes() const {
    const auto put = [](uint8_t* to, uint32_t word) { __builtin_memcpy(to, &word, sizeof word); };
    for_each_section([&](const Section& section, int lane) {
      uint8_t* const target = section.target;
      const int groups = section.groups;
      // Only a whole section of int8 leaves its last word as it is set here.
      put(target + gpu::section_bytes(kFormat, groups) - 4, 0);
      for (int group = 0; group < groups; ++group) {
        for (int at = 0; at < gpu::group_code_bytes(kFormat); at += 4)
          put(target + gpu::codes_at(kFormat, group) + at, words_[at / 4][lane + group]);
        put(target + gpu::scale_at(kFormat, groups, group), scales_[lane + group]);
      }
    });
  }

  static constexpr int kWords = sizeof(gpu::GroupCodes::words) / 4;

  // The fields of gpu::RotatedGroup and gpu::GroupCodes, with a lane for each group
  alignas(kCacheLine) float columns_[kGroup][kLanes];
  float unit_[kLanes];
  int loudest_[kLanes], finite_[kLanes];
  uint32_t words_[kWords][kLanes], scales_[kLanes];

  Section sections_[kLanes];
  int format_, count_ = 0, groups_ = 0;
};

template <class V>
constexpr EncodeKernels kEncodeKernels = {encode_fp8<V, 3>, encode_fp8<V, 2>, IntegerEncoder<V>::encode};

}  // namespace foveal::cpu
