#include "metal_sim/library.h"

#include <cpuid.h>
#include <algorithm>
#include <deque>

#include "base/log.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "metal_sim/arguments.h"
#include "metal_sim/compiler.h"

namespace foveal::metal_sim {
namespace {

constexpr uint64_t kMostPerAxis = 0xffffffff;
constexpr size_t kGroupMemoryStep = 16;

Check check_from_environment() {
  const std::string_view value = setting("FOVEAL_METAL_SIM_CHECK");
  if (value.empty() || value == "1") return Check::on;
  if (value == "0") return Check::off;
  if (value == "strict") return Check::strict;
  throw std::invalid_argument(concat("FOVEAL_METAL_SIM_CHECK must be 0, 1 or strict, but is \"", value, '"'));
}

void log_counts(const Signature& kernel, const Counts& counts) {
  std::string line = concat("metal-sim: ", kernel.name, ": ", counts.matrix_operations, " matrix operations, ",
                            counts.barriers, " barriers; bytes read/written:");
  for (const Signature::Parameter& parameter : kernel.parameters) {
    if (parameter.threadgroup) continue;
    const Counts::Traffic& traffic = counts.arguments[parameter.index];
    line += concat(' ', parameter.name, ' ', traffic.read, '/', traffic.written);
  }
  log(line);
}

void add_to_totals(std::span<const runtime::Argument> arguments, const Counts& counts) {
  Totals& totals = thread_totals();
  ++totals.launches;
  totals.matrix_operations += counts.matrix_operations;
  totals.barriers += counts.barriers;
  for (size_t i = 0; i < std::min(arguments.size(), counts.arguments.size()); ++i) {
    if (arguments[i].kind != runtime::Argument::Kind::value)
      totals.bytes_moved += counts.arguments[i].read + counts.arguments[i].written;
  }
}

// A program's fast build and its stepwise build (see compiler.h), whose kernels come in the same order.
class Modules {
 public:
  explicit Modules(Program program) : fast(std::move(program.object)), translated_(std::move(program.translated)) {}

  const Module& stepwise() {
    const std::lock_guard lock(mutex_);
    if (!stepwise_) stepwise_.emplace(compile_stepwise(translated_));
    return *stepwise_;
  }

  const Module fast;

 private:
  std::string translated_;
  std::mutex mutex_;
  std::optional<Module> stepwise_;
};

class LoadedKernel final : public Kernel {
 public:
  LoadedKernel(Modules& modules, size_t number, const Options& options)
      : Kernel(modules.fast.kernels()[number].name, {kMostPerAxis, kMostPerAxis, kMostPerAxis}, {1024, 1024, 1024}),
        modules_(modules),
        number_(number),
        signature_(modules.fast.kernels()[number]),
        options_(options) {
    for (const Signature::Parameter& parameter : signature_.parameters) {
      (parameter.threadgroup ? group_bindings_ : bindings_).push_back(static_cast<const Binding&>(parameter));
    }
    for (const Signature::Variable& variable : signature_.variables) {
      static_memory_ = round_up(static_memory_, variable.alignment) + variable.size;
    }
    static_memory_ = round_up(static_memory_, kGroupMemoryStep);
  }

  int max_threads() const override {
    return std::min<Word>(std::min(options_.max_threads, options_.kernel_threads), signature_.max_threads);
  }
  const std::vector<Binding>& bindings() const override { return bindings_; }
  const std::vector<Binding>& group_bindings() const override { return group_bindings_; }
  size_t static_group_memory() const override { return static_memory_; }

  void check_group_memory(size_t dynamic) const {
    const size_t most = options_.group_memory;
    if (dynamic <= most && static_memory_ + round_up(dynamic, kGroupMemoryStep) <= most) return;
    throw std::invalid_argument(concat(name(), ": a group may have ", most, " bytes of threadgroup memory, but the ",
                                       "kernel's variables take ", static_memory_, " and group_memory is ", dynamic));
  }

 private:
  void check_launch(const runtime::Launch& launch) const {
    check_group_memory(launch.group_memory);
    for (const Binding& binding : group_bindings_) {
      if (binding.index != 0) {
        throw std::invalid_argument(concat(name(), ": a launch can size only [[threadgroup(0)]], but ", binding.name,
                                           " has index ", binding.index));
      }
      if (launch.group_memory < binding.least_size) {
        throw std::invalid_argument(concat(name(), ": ", binding.name, " needs group_memory of at least ",
                                           binding.least_size, " bytes, but it is ", launch.group_memory));
      }
    }
    const runtime::Extent &groups = launch.groups, &size = launch.group_size;
    const auto grid = launch.threads.value_or(runtime::Extent{groups.x * size.x, groups.y * size.y, groups.z * size.z});
    if (const uint64_t longest = std::max({grid.x, grid.y, grid.z}); longest > kMostPerAxis) {
      throw std::invalid_argument(concat(name(), ": an axis may have ", kMostPerAxis, " threads, but has ", longest));
    }
  }

  void submit(const runtime::Launch& launch, std::span<const runtime::Argument> arguments) const override {
    check_launch(launch);
    const BoundArguments bound = bind_arguments(signature_, arguments);
    Job job{launch, bound.list, options_.check ? *options_.check : check_from_environment()};
    std::optional<Counts> counts = run(modules_.fast, signature_, job);
    if (!counts) {
      log(concat("metal-sim: ", name(), " counts on lanes moving in step, and is run again one step at a time"));
      job.stepwise = true;
      const Module& module = modules_.stepwise();
      counts = run(module, module.kernels()[number_], job);
    }
    thread_counts({}) = thread_counts(name()) = std::move(counts.value());
    add_to_totals(arguments, last_counts());
    if (logging()) log_counts(signature_, last_counts());
  }

  Modules& modules_;
  size_t number_;
  const Signature& signature_;
  Options options_;
  std::vector<Binding> bindings_, group_bindings_;
  size_t static_memory_ = 0;
};

class LoadedLibrary final : public Library {
 public:
  LoadedLibrary(const std::string& binary, const Options& options) : modules_(Program::unpack(binary)) {
    for (size_t i = 0; i < modules_.fast.kernels().size(); ++i) kernels_.emplace_back(modules_, i, options);
  }

  std::vector<std::string> kernel_names() const override {
    std::vector<std::string> names;
    names.reserve(kernels_.size());
    for (const Kernel& kernel : kernels_) names.push_back(kernel.name());
    return names;
  }

  const Kernel& kernel(std::string_view name) override {
    std::string others;
    for (const LoadedKernel& kernel : kernels_) {
      if (kernel.name() != name) continue;
      kernel.check_group_memory(0);
      return kernel;
    }
    for (const Kernel& kernel : kernels_) others += (others.empty() ? "" : ", ") + kernel.name();
    throw std::invalid_argument(
        concat("there is no kernel named ", name, "; the source has ", others.empty() ? "none" : others));
  }

 private:
  Modules modules_;
  std::deque<LoadedKernel> kernels_;
};

}  // namespace

std::optional<std::string> why_unavailable() {
  unsigned a = 0, b = 0, features = 0, d = 0;
  __get_cpuid(1, &a, &b, &features, &d);
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || (features & bit_F16C) == 0) {
    return "needs a processor with AVX2, FMA and F16C";
  }
  return why_no_compiler();
}

std::string library_toolchain() { return toolchain_key(); }

std::string build_library(const runtime::Source& source, const runtime::Defines& defines, Version version) {
  return compile(source, defines, version).pack();
}

std::shared_ptr<Library> load_library(const std::string& binary, const Options& options) {
  return std::make_shared<LoadedLibrary>(binary, options);
}

}  // namespace foveal::metal_sim
