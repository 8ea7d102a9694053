// Detecting Intel's AMX, getting Linux's permission for it, and configuring its tile registers.
#pragma once

#include <array>
#include <cstdint>
#include <system_error>

namespace foveal::cpu {

/// Whether the processor has AMX-BF16 and AMX-INT8, and Linux saves its registers. The processor must have AVX.
bool has_amx();

/// Asks Linux to let this process use AMX, which enlarges its signal frames. Gives the reason if it refuses.
std::error_code request_amx();

/// Makes that request succeed, for a process that emulates the instructions. It must come before any other call.
void assume_amx();
bool amx_is_assumed();

/// While it lives, this thread's tile registers are 16 rows of 64 bytes. Afterwards they are configured as before,
/// since oneDNN remembers what it last set, and a thread that had none is spared saving 8 KB whenever it is switched
/// out.
class AmxConfig {
 public:
  /// Does nothing unless `wanted`.
  explicit AmxConfig(bool wanted);
  ~AmxConfig();
  AmxConfig(const AmxConfig&) = delete;
  AmxConfig& operator=(const AmxConfig&) = delete;

  /// The operand of ldtilecfg. Palette 0 releases the registers.
  struct alignas(64) Shapes {
    uint8_t palette, start_row;
    std::array<uint8_t, 14> reserved;
    std::array<uint16_t, 16> row_bytes;
    std::array<uint8_t, 16> rows;
  };

 private:
  Shapes saved_{};
  bool wanted_;
};

}  // namespace foveal::cpu
