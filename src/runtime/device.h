// The interface to a GPU that compiles kernels at run time. Everything here may be called from several threads.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>

#include "runtime/source.h"

namespace foveal::runtime {

struct Limits {
  int max_threads = 0;      ///< In one group
  size_t group_memory = 0;  ///< The most that one group may have
  int simd_width = 0;
  bool unified_memory = false;

  // Only CUDA reports these.
  int architecture = 0;  ///< 90 for sm_90
  int processors = 0;
  size_t processor_memory = 0;  ///< What the groups on one processor share
};

struct Extent {
  uint64_t x = 1, y = 1, z = 1;
};

struct Launch {
  Extent groups, group_size;
  size_t group_memory = 0;  ///< Beside the kernel's static arrays; on Metal, its [[threadgroup(0)]]
  void* stream = nullptr;   ///< CUDA's
  /// If given, `groups` is the fewest that cover it. Metal then runs exactly these threads, cutting the last groups
  /// short as dispatchThreads does. CUDA runs whole groups.
  std::optional<Extent> threads;
  /// On CUDA, lets the kernel start while the one before it ends. It must call await_earlier_kernel().
  bool overlaps = false;
  /// The most time that it takes, in multiply-adds, by which Metal ends its command buffers. Zero is for a kernel whose
  /// threads each only move a few rows.
  double cost = 0;
  bool users_kernel = false;  ///< Its time is not known.
  int cluster_rows = 1;       ///< On CUDA from sm_90: so many groups that are neighbours in y make a cluster.
};

/// Memory that stays on the device. Its last owner may let go of it while launches that use it are still queued.
class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual size_t size() const = 0;
  /// These copy the first `bytes`, after the launches queued so far, and return when they have.
  virtual void write(const void* from, size_t bytes) = 0;
  virtual void read(void* to, size_t bytes) const = 0;
  /// Where the host sees the buffer without waiting for launches, or null if it does not.
  virtual void* host_address() const { return nullptr; }
};

/// Argument i is a CUDA kernel's parameter i, or a Metal kernel's [[buffer(i)]].
struct Argument {
  enum class Kind : uint8_t {
    value,   ///< `size` bytes at `data`, which the launch copies
    host,    ///< `size` bytes of the caller's memory at `data`. The launch returns only once it is done with them.
    device,  ///< A GPU tensor's `size` bytes from `data`, in the terms of TensorView::data
    buffer,
  };

  Kind kind = Kind::value;
  const void* data = nullptr;
  size_t size = 0;
  bool written = false;  ///< Whether the kernel may write there
  std::shared_ptr<Buffer> buffer;

  template <class T>
  static Argument of(const T& value) {
    return {Kind::value, &value, sizeof value};
  }
  static Argument of(const std::shared_ptr<Buffer>& buffer) {
    return {Kind::buffer, nullptr, buffer->size(), true, buffer};
  }
};

class Kernel {
 public:
  virtual ~Kernel() = default;

  const std::string& name() const { return name_; }
  /// The most threads in one group of this kernel, which may be fewer than the device allows.
  virtual int max_threads() const = 0;

  /// Queues the launch. Throws std::invalid_argument if it is empty or past the limits, or if the arguments do not suit
  /// the kernel.
  void launch(const Launch& launch, std::span<const Argument> arguments) const;

 protected:
  /// `max_groups` and `max_size` bound each axis.
  Kernel(std::string name, Extent max_groups, Extent max_size)
      : name_(std::move(name)), max_groups_(max_groups), max_size_(max_size) {}

  /// The groups and their size have been checked. Group memory and the arguments have not.
  virtual void submit(const Launch& launch, std::span<const Argument> arguments) const = 0;

 private:
  std::string name_;
  Extent max_groups_, max_size_;
};

class Library {
 public:
  virtual ~Library() = default;
  /// The kernel lives as long as the library. Throws std::invalid_argument if there is none of this name.
  virtual const Kernel& kernel(std::string_view name) = 0;
};

/// Keeps what it compiles in memory and on disk. A subclass says how to compile and how to load.
class Device {
 public:
  virtual ~Device() = default;

  /// What the hardware calls itself.
  virtual std::string description() const = 0;
  virtual const Limits& limits() const = 0;
  /// At least one byte, with any contents.
  virtual std::shared_ptr<Buffer> buffer(size_t bytes) = 0;
  /// On Metal, a buffer that has a host address.
  virtual std::shared_ptr<Buffer> mapped_buffer(size_t bytes) { return buffer(bytes); }
  /// Waits for the launches queued so far. Throws std::runtime_error if one has failed.
  virtual void synchronize() = 0;

  /// Different libraries compile side by side, and each only once. A failure is thrown as std::runtime_error, in the
  /// compiler's words, and is not kept.
  std::shared_ptr<Library> compile(const Source& source, const Defines& defines);

  /// The libraries kept in memory. Those that are still held elsewhere outlive the clearing.
  size_t cache_size();
  void clear_cache();

 protected:
  /// All that the binary depends on beside the source and its macros: the compiler's version, its flags, the chip.
  /// Empty keeps the binary off the disk, for a device whose `load` does the compiling.
  virtual std::string toolchain() = 0;
  virtual std::string build(const Source& source, const Defines& defines) = 0;
  virtual std::shared_ptr<Library> load(const std::string& binary) = 0;

 private:
  struct Entry {
    std::mutex compiling;
    std::shared_ptr<Library> library;  ///< Guarded by the device's mutex
  };

  std::shared_ptr<Library> make_library(const Source& source, const Defines& defines);

  std::mutex mutex_;
  /// By the macros' length, the source's digest and the macros. Those hold the text of a call's functions, which would
  /// take longer to hash than a kernel takes to launch, and the length settles most comparisons.
  std::map<std::tuple<size_t, std::string, std::string>, std::shared_ptr<Entry>, std::less<>> entries_;
};

}  // namespace foveal::runtime
