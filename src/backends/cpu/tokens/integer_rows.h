// Writing a row of an int8 or int4 cache.
#pragma once

#include <cstdint>

#include "problem/format.h"

namespace foveal::cpu {

/// Writes row_bytes(format, dim) bytes.
void encode_row(Format format, const float* head, int64_t dim, uint8_t* row);

}  // namespace foveal::cpu
