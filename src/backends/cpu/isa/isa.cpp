// Finding the instruction sets that this processor can run.
#include "backends/cpu/isa/isa.h"

#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "backends/cpu/isa/amx_config.h"
#include "base/settings.h"
#include "base/text.h"

#ifdef FOVEAL_CPU_X86
#include <cpuid.h>
#elif defined(FOVEAL_CPU_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foveal::cpu {
namespace {

#ifdef FOVEAL_CPU_X86
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Cpuid(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

void add_native(std::vector<Isa>& isas) {
  // The builtin also checks that the system saves the registers, but not every compiler's knows F16C.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || (Cpuid(1, 0).ecx & bit_F16C) == 0) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl")) {
    const bool vnni = __builtin_cpu_supports("avx512vnni"), vbmi = __builtin_cpu_supports("avx512vbmi");
    const Isa avx512 = {.name = "avx512",
                        .kernels = &kAvx512Kernels,
                        .decode_int = vnni ? &kAvx512VnniIntegerDecode : nullptr,
                        .prefill_8bit = vnni ? &kAvx512VnniPrefill : nullptr};
    isas.push_back(avx512);
    if (__builtin_cpu_supports("avx512bf16")) {
      Isa bf16 = avx512;
      if (vbmi && vnni) bf16.decode_int = &kAvx512Bf16IntegerDecode;
      Isa amx = bf16;
      bf16.name = "avx512_bf16";
      bf16.prefill_bf16 = &kAvx512Bf16Prefill;
      bf16.decode_bf16 = vbmi ? &kAvx512Bf16Decode : nullptr;
      // Intel's cores do fewer products a cycle with the dot instruction than with FMA; AMD's do twice as many.
      isas.insert(__builtin_cpu_is("amd") ? isas.begin() : isas.end(), bf16);
      amx.name = "amx";
      amx.prefill_amx = &kAmxPrefill;
      amx.prefill_8bit = &kAmx8BitPrefill;
      if (has_amx() || amx_is_assumed()) isas.insert(has_amx() ? isas.begin() : isas.end(), amx);
    }
  }
  constexpr unsigned kAvxVnniBit = 1U << 4;
  Isa avx2 = {.name = "avx2", .kernels = &kAvx2Kernels, .decode_int = &kAvx2IntegerDecode};
  if ((Cpuid(7, 1).eax & kAvxVnniBit) != 0) {
    isas.push_back({.name = "avx2",
                    .kernels = &kAvx2Kernels,
                    .decode_int = &kAvxVnniIntegerDecode,
                    .prefill_8bit = &kAvxVnniPrefill});
    avx2.name = "avx2_no_vnni";
  }
  isas.push_back(avx2);
}
#elif defined(FOVEAL_CPU_NEON)
bool has_dot_products() {
#ifdef __linux__
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  return true;  // As on every Mac
#else
  return false;
#endif
}

void add_native(std::vector<Isa>& isas) {
  Isa& neon = isas.emplace_back(Isa{"neon", &kNeonKernels});
  if (!has_dot_products()) return;
  neon.decode_int = &kNeonIntegerDecode;
  neon.prefill_8bit = &kNeonDotPrefill;
}
#else
void add_native(std::vector<Isa>& /*isas*/) {}
#endif

}  // namespace

std::span<const Isa> available_isas() {
  // Never destroyed, since other threads may still make calls while the process exits.
  static const auto* const isas = [] {
    auto* found = new std::vector<Isa>;
    add_native(*found);
    found->push_back({"portable", &kPortableKernels});
    return found;
  }();
  return *isas;
}

const Isa& chosen_isa() {
  const std::string_view wanted = setting("FOVEAL_CPU_ISA");
  for (const Isa& isa : available_isas()) {
    if (wanted.empty() || isa.name == wanted) return isa;
  }
  std::string names;
  for (const Isa& isa : available_isas()) names.append(names.empty() ? "" : ", ").append(isa.name);
  throw std::invalid_argument(
      concat("FOVEAL_CPU_ISA must be one of ", names, " on this processor, but is \"", wanted, "\""));
}

const Isa& isa_for_attention(DType dtype, Precision precision) {
  const Isa& isa = chosen_isa();
  if (isa.prefill_amx == nullptr || (dtype != DType::bfloat16 && precision != Precision::eight_bit)) return isa;
  const std::error_code refusal = request_amx();
  if (!refusal) return isa;
  if (setting("FOVEAL_CPU_ISA").empty()) return available_isas()[1];
  throw std::system_error(refusal, "FOVEAL_CPU_ISA is \"amx\", but Linux refuses its use");
}

}  // namespace foveal::cpu
