#include "runtime/device.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "base/log.h"
#include "base/text.h"
#include "runtime/disk_cache.h"

namespace foveal::runtime {
namespace {

std::string spell(const Extent& extent) { return concat('(', extent.x, ", ", extent.y, ", ", extent.z, ')'); }

}  // namespace

void Kernel::launch(const Launch& launch, std::span<const Argument> arguments) const {
  const auto require = [&](const char* what, const Extent& given, const Extent& most) {
    if (given.x - 1 < most.x && given.y - 1 < most.y && given.z - 1 < most.z) return;
    throw std::invalid_argument(
        concat(name_, ": ", what, " must be from (1, 1, 1) to ", spell(most), ", but is ", spell(given)));
  };
  const Extent& size = launch.group_size;
  require("groups", launch.groups, max_groups_);
  require("group_size", size, max_size_);
  if (size.x * size.y * size.z > static_cast<uint64_t>(max_threads())) {
    throw std::invalid_argument(concat(name_, ": a group of this kernel may have ", max_threads(),
                                       " threads, but group_size is ", spell(size)));
  }
  submit(launch, arguments);
}

std::shared_ptr<Library> Device::compile(const Source& source, const Defines& defines) {
  const std::tuple<size_t, std::string_view, std::string_view> key = {defines.text().size(), source.digest(),
                                                                      defines.text()};
  std::unique_lock lock(mutex_);
  auto found = entries_.find(key);
  if (found == entries_.end()) found = entries_.emplace(key, std::make_shared<Entry>()).first;
  if (found->second->library) return found->second->library;
  const std::shared_ptr<Entry> entry = found->second;
  lock.unlock();

  const std::lock_guard compiling(entry->compiling);
  lock.lock();
  if (entry->library) return entry->library;
  lock.unlock();
  std::shared_ptr<Library> library = make_library(source, defines);
  lock.lock();
  return entry->library = std::move(library);
}

std::shared_ptr<Library> Device::make_library(const Source& source, const Defines& defines) {
  const auto start = std::chrono::steady_clock::now();
  const std::string tools = toolchain(), disk_key = concat(source.digest(), defines.text(), '\n', tools);
  std::optional<std::string> binary = tools.empty() ? std::nullopt : read_cached(disk_key);
  const bool cached = binary.has_value();
  if (!cached) {
    binary = build(source, defines);
    if (!tools.empty()) write_cached(disk_key, *binary);
  }
  std::shared_ptr<Library> library = load(*binary);
  const auto taken = std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
  log(concat(cached ? "loaded from disk" : "compiled", " in ", taken.count(), " ms: ", source.main().name, ' ',
             defines.spell()));
  return library;
}

size_t Device::cache_size() {
  const std::lock_guard lock(mutex_);
  return std::count_if(entries_.begin(), entries_.end(),
                       [](const auto& item) { return item.second->library != nullptr; });
}

void Device::clear_cache() {
  // Unloading may wait for the device, so it happens after the lock is released.
  decltype(entries_) dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(entries_);
}

}  // namespace foveal::runtime
