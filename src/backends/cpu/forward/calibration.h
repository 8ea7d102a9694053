// Choosing the calibration of the 8-bit kernel from a sample of tokens.
#pragma once

#include "backends/cpu/forward/mainloop.h"
#include "backends/cpu/kernels/prefill_8bit/interface.h"

namespace foveal::cpu {

/// For the work tile's sequence and KV head. Nothing else has a say, so all their work tiles get the same.
void calibrate(Mainloop& loop, Calibration& calibration);

}  // namespace foveal::cpu
