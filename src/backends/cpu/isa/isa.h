// Choosing the instruction set.
#pragma once

#include <span>
#include <string_view>

#include "backends/cpu/kernels/prefill_8bit/interface.h"
#include "foveal/attention.h"

namespace foveal::cpu {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  /// Kernels that only some sets have; else null.
  const AttentionKernel *prefill_bf16 = nullptr, *prefill_amx = nullptr, *decode_bf16 = nullptr;
  const IntegerDecodeKernels* decode_int = nullptr;
  const EightBitKernel* prefill_8bit = nullptr;
};

/// What this processor can run, the default first.
std::span<const Isa> available_isas();

/// The default, or the one that FOVEAL_CPU_ISA names. Throws std::invalid_argument if that one is not available.
const Isa& chosen_isa();

/// The same, with Linux's permission if the call may use AMX. If Linux refuses, the next best set stands in for the
/// default, and a set that was named throws std::system_error.
const Isa& isa_for_attention(DType dtype, Precision precision);

}  // namespace foveal::cpu
