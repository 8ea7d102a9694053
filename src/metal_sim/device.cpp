#include "metal_sim/device.h"

#include <map>
#include <stdexcept>
#include <utility>

#include "base/settings.h"
#include "base/text.h"
#include "metal_sim/buffer.h"
#include "metal_sim/library.h"

namespace foveal::metal_sim {
namespace {

template <Version kVersion>
Device& lasting() {
  // Never destroyed: another thread may still be in a launch when the process exits.
  static auto* const device = new Device({.version = kVersion});
  return *device;
}

}  // namespace

Counts& thread_counts(std::string_view kernel) {
  thread_local std::map<std::string, Counts> counts;
  return counts[std::string(kernel)];
}

const Counts& last_counts(std::string_view kernel) { return thread_counts(kernel); }

Totals& thread_totals() {
  thread_local Totals totals;
  return totals;
}

Totals take_totals() { return std::exchange(thread_totals(), {}); }

Device::Device(const Options& options) : options_(options) {
  if (const auto reason = why_unavailable()) throw std::runtime_error("metal-sim " + *reason);
  const Options apple;
  if (options.max_threads > apple.max_threads || options.group_memory > apple.group_memory) {
    throw std::invalid_argument(concat("metal-sim: a group has at most ", apple.max_threads, " threads and ",
                                       apple.group_memory, " bytes, but the options give ", options.max_threads,
                                       " and ", options.group_memory));
  }
  limits_ = {.max_threads = options.max_threads,
             .group_memory = options.group_memory,
             .simd_width = 32,
             .unified_memory = true};
}

std::string Device::description() const { return "Metal simulated on the CPU"; }

std::shared_ptr<runtime::Buffer> Device::buffer(size_t bytes) {
  thread_totals().bytes_allocated += bytes;
  return std::make_shared<Buffer>(bytes);
}

std::string Device::toolchain() { return concat(library_toolchain(), " for Metal ", int{options_.version}); }

std::string Device::build(const runtime::Source& source, const runtime::Defines& defines) {
  return build_library(source, defines, options_.version);
}

std::shared_ptr<runtime::Library> Device::load(const std::string& binary) { return load_library(binary, options_); }

Device& device() {
  const std::string_view name = setting("FOVEAL_METAL_SIM_VERSION");
  if (name.empty() || name == "3.1") return device(kMetal31);
  if (name == "3.2") return device(kMetal32);
  if (name == "4.0") return device(kMetal40);
  throw std::invalid_argument(concat("FOVEAL_METAL_SIM_VERSION must be 3.1, 3.2 or 4.0, but is \"", name, "\""));
}

Device& device(Version version) {
  return version == kMetal31 ? lasting<kMetal31>() : version == kMetal32 ? lasting<kMetal32>() : lasting<kMetal40>();
}

}  // namespace foveal::metal_sim
