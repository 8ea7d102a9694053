// The part of the simulator that exists only where it can run. Elsewhere unsupported.cpp stands for it.
#pragma once

#include "metal_sim/device.h"

namespace foveal::metal_sim {

std::string library_toolchain();
std::string build_library(const runtime::Source& source, const runtime::Defines& defines, Version version);
std::shared_ptr<Library> load_library(const std::string& binary, const Options& options);

/// The counts that last_counts returns.
Counts& thread_counts(std::string_view kernel);
/// The totals that take_totals returns.
Totals& thread_totals();

}  // namespace foveal::metal_sim
