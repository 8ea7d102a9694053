// A Metal device that runs on the CPU. docs/internals/metal-simulator.md says what it checks and what it cannot show.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace foveal::metal_sim {

enum class Check : uint8_t {
  off,     ///< Only what would harm the process is reported, such as an access out of range.
  on,      ///< Races and divergent barriers too. The lanes of a SIMD group move in step.
  strict,  ///< Only barriers order memory, even among lanes, and threadgroup memory must be written before it is read.
};

/// Versions of the Metal language, as __METAL_VERSION__ spells them.
enum Version : int16_t { kMetal31 = 310, kMetal32 = 320, kMetal40 = 400 };

struct Options {
  std::optional<Check> check;  ///< If absent, each launch reads FOVEAL_METAL_SIM_CHECK: 0, 1 (the default) or strict.
  int max_threads = 1024;
  int kernel_threads = 1024;  ///< A kernel's own limit, which a real device lowers when registers run short
  size_t group_memory = 32768;
  Version version = kMetal31;
};

/// A kernel's [[buffer(index)]] or [[threadgroup(index)]].
struct Binding {
  int index = 0;
  std::string name;
  bool writable = false;
  size_t least_size = 0;  ///< Of the type that it points or refers to
  size_t alignment = 1;
};

class Kernel : public runtime::Kernel {
 public:
  /// In the order of the parameters.
  virtual const std::vector<Binding>& bindings() const = 0;
  virtual const std::vector<Binding>& group_bindings() const = 0;
  /// The bytes of its threadgroup variables.
  virtual size_t static_group_memory() const = 0;

 protected:
  using runtime::Kernel::Kernel;
};

class Library : public runtime::Library {
 public:
  virtual std::vector<std::string> kernel_names() const = 0;
  /// Also throws std::invalid_argument if the kernel's threadgroup variables exceed the device's memory.
  const Kernel& kernel(std::string_view name) override = 0;
};

/// What a launch did.
struct Counts {
  struct Traffic {
    uint64_t read = 0, written = 0;
    uint64_t loads = 0;  ///< The accesses in which they were read
  };

  uint64_t matrix_operations = 0;  ///< 8x8x8 products, each counted once for its SIMD group
  uint64_t most_in_a_group = 0;    ///< Of those, in the busiest threadgroup
  uint64_t barriers = 0;           ///< Threadgroup barriers, each counted once for its group
  std::vector<Traffic> arguments;  ///< Bytes. Memory that two arguments share counts for only one of them.
};

/// The counts of this thread's last completed launch, or of its last launch of the named kernel.
const Counts& last_counts(std::string_view kernel = {});

/// What many launches did together.
struct Totals {
  uint64_t launches = 0, matrix_operations = 0, barriers = 0;
  uint64_t bytes_moved = 0;      ///< Read and written, through all but the arguments that are passed by value
  uint64_t bytes_allocated = 0;  ///< In new buffers
};

/// Of this thread's launches and buffers since it last asked.
Totals take_totals();

/// Why the simulator cannot run on this machine, if it cannot.
std::optional<std::string> why_unavailable();

/// Compiles to a Library. A launch runs on the calling thread, and throws std::runtime_error at the first fault.
class Device final : public runtime::Device {
 public:
  /// Throws std::runtime_error if the simulator is unavailable.
  explicit Device(const Options& options = {});

  std::string description() const override;
  const runtime::Limits& limits() const override { return limits_; }
  std::shared_ptr<runtime::Buffer> buffer(size_t bytes) override;
  void synchronize() override {}

 private:
  std::string toolchain() override;
  std::string build(const runtime::Source& source, const runtime::Defines& defines) override;
  std::shared_ptr<runtime::Library> load(const std::string& binary) override;

  Options options_;
  runtime::Limits limits_;
};

/// The process's "metal-sim" for the version in FOVEAL_METAL_SIM_VERSION: 3.1 (the default), 3.2 or 4.0.
Device& device();
Device& device(Version version);

}  // namespace foveal::metal_sim
