// AMX on x86-64 Linux, and stubs elsewhere.
#include "backends/cpu/isa/amx_config.h"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace foveal::cpu {
namespace {

bool assumed = false;

static_assert(sizeof(AmxConfig::Shapes) == 64);
constexpr AmxConfig::Shapes kFullTiles = {
    .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

void set_shapes(const AmxConfig::Shapes& shapes) { asm volatile("ldtilecfg (%0)" : : "r"(&shapes) : "memory"); }

}  // namespace

bool has_amx() {
  // Older headers lack these: AMX-BF16, -TILE and -INT8 in CPUID, and the shapes and the contents in XCR0.
  constexpr unsigned kFeatures = 1U << 22 | 1U << 24 | 1U << 25, kState = 1U << 17 | 1U << 18;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0, saved = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  return (edx & kFeatures) == kFeatures && (saved & kState) == kState;
}

std::error_code request_amx() {
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  constexpr long kRequestPermission = 0x1023, kContents = 18;
  static const int error = assumed || syscall(SYS_arch_prctl, kRequestPermission, kContents) == 0 ? 0 : errno;
  return {error, std::generic_category()};
}

void assume_amx() { assumed = true; }
bool amx_is_assumed() { return assumed; }

AmxConfig::AmxConfig(bool wanted) : wanted_(wanted) {
  if (!wanted_) return;
  asm volatile("sttilecfg (%0)" : : "r"(&saved_) : "memory");
  set_shapes(kFullTiles);
}

AmxConfig::~AmxConfig() {
  if (wanted_) set_shapes(saved_);
}

}  // namespace foveal::cpu

#else

namespace foveal::cpu {

bool has_amx() { return false; }
std::error_code request_amx() { return std::make_error_code(std::errc::not_supported); }
bool amx_is_assumed() { return false; }
AmxConfig::AmxConfig(bool wanted) : wanted_(wanted) {}
AmxConfig::~AmxConfig() { static_cast<void>(wanted_); }

}  // namespace foveal::cpu

#endif
