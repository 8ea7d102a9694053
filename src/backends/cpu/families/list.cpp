// The list of kernel families.
#include <algorithm>
#include <array>

#include "backends/cpu/families/family.h"
#include "base/log.h"
#include "base/text.h"

namespace foveal::cpu {

extern const Family k8BitPrefillFamily, kIntDecodeFamily, kBf16DecodeFamily, kDecodeFamily, kGatheredFamily,
    kAmxPrefillFamily, kBf16PrefillFamily, kPrefillFamily;

std::span<const Family* const> families() {
  static constexpr std::array kList = {&k8BitPrefillFamily, &kIntDecodeFamily,  &kBf16DecodeFamily,  &kDecodeFamily,
                                       &kGatheredFamily,    &kAmxPrefillFamily, &kBf16PrefillFamily, &kPrefillFamily};
  return kList;
}

const Family& choose_family(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  const auto fits = [&](const Family* family) { return family->why_not(problem, isa, work) == nullptr; };
  return **std::find_if(families().begin(), families().end() - 1, fits);
}

void log_passed_over(const AttentionProblem& problem, const Isa& isa, const Workload& work) {
  for (const Family* family : families()) {
    const char* reason = family->why_not(problem, isa, work);
    if (reason == nullptr) return;
    log(concat("passed over cpu ", family->name, ": ", reason));
  }
}

}  // namespace foveal::cpu
