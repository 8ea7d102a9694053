#include "backends/cpu/tokens/integer_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "problem/integer_codes.h"

namespace foveal::cpu {

void encode_row(Format format, const float* head, int64_t dim, uint8_t* row) {
  using namespace gpu;
  const int number = static_cast<int>(format), groups = count_groups(static_cast<int>(dim));
  for (int first = 0; first < groups; first += kSectionGroups) {
    const int count = std::min<int>(groups - first, kSectionGroups);
    std::array<RotatedGroup, kSectionGroups> section;
    uint32_t scale = 0;
    for (int i = 0; i < count; ++i) {
      const int64_t column = int64_t{first + i} * kGroupColumns;
      std::array<float, kGroupColumns> x{};
      std::copy_n(head + column, std::min<int64_t>(dim - column, kGroupColumns), x.begin());
      section[i] = rotate_group(x.data());
      if (format == Format::int8) scale = std::max(scale, int8_scale(section[i]));
    }
    // Only a whole section of int8 leaves its last word as it is set here.
    std::fill_n(row + gpu::row_bytes(number, first + count) - sizeof(scale), sizeof(scale), 0);
    for (int i = 0; i < count; ++i) {
      const GroupCodes codes = format == Format::int8 ? encode_int8(section[i], scale) : encode_int4(section[i]);
      std::memcpy(row + codes_at(number, first + i), codes.words, group_code_bytes(number));
      std::memcpy(row + scale_at(number, groups, first + i), &codes.scale, sizeof(codes.scale));
    }
  }
}

}  // namespace foveal::cpu
