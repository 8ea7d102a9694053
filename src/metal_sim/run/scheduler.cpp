// Threadgroups run one after another. Within one, each SIMD group runs up to the next threadgroup barrier. Its lanes
// are coroutines: each runs until it stops at a SIMD-group function or a barrier, and then yields to the next.
#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/text.h"
#include "metal_sim/run/grid.h"
#include "metal_sim/run/lanes.h"
#include "metal_sim/run/memory.h"
#include "metal_sim/run/stacks.h"

namespace foveal::metal_sim {
namespace {

struct NeedsSteps {};

abi::Operation operation_of(const abi::Lane& lane) { return static_cast<abi::Operation>(lane.operation & 0xff); }

// Unoptimised code lies in the order of the source, so return addresses tell which thread has come less far.
bool comes_before(const Calls& a, const Calls& b) {
  const auto first = a.span(), second = b.span();
  return std::lexicographical_compare(first.rbegin(), first.rend(), second.rbegin(), second.rend());
}

// A thread that polls an atomic never yields to the thread that it waits for. Metal promises no such progress either,
// so a long poll is a fault.
class Spin {
 public:
  bool goes_on(Word address, Word bytes) {
    Word value = 0;
    std::memcpy(&value, reinterpret_cast<const void*>(address), bytes);
    if (address != address_ || value != value_) polls_ = 0;
    address_ = address;
    value_ = value;
    return ++polls_ > kMostPolls;
  }

 private:
  static constexpr Word kMostPolls = Word{1} << 22;
  Word address_ = 0, value_ = 0, polls_ = 0;
};

class Scheduler {
 public:
  Scheduler(const Module& module, const Signature& kernel, const Job& job, Stacks& stacks)
      : module_(module),
        link_(module.link()),
        kernel_(kernel),
        job_(job),
        stacks_(stacks),
        grid_(job.launch),
        memory_(module, kernel, job),
        lanes_(grid_.threads()) {
    stacks.reserve(lanes_.size());
    link_.runtime = reinterpret_cast<Word>(this);
    link_.access = reinterpret_cast<Word>(on_access);
    link_.ask = reinterpret_cast<Word>(on_question);
  }

  std::optional<Counts> run() {
    try {
      do {
        const uint64_t before = counts_.matrix_operations;
        run_group();
        counts_.most_in_a_group = std::max(counts_.most_in_a_group, counts_.matrix_operations - before);
      } while (grid_.next_group());
    } catch (const NeedsSteps&) {
      memory_.undo_writes();
      stacks_.release();
      return std::nullopt;
    } catch (...) {
      stacks_.release();
      throw;
    }
    counts_.arguments = memory_.traffic();
    return counts_;
  }

 private:
  // From here to run_group, the functions run on a kernel's stack.

  static void on_access(Word address, Word bytes, Word kind, Word frame, Scheduler* self) noexcept {
    if (self->in_doubt_ || !self->memory_.passes_quickly(self->current().actor, address, bytes, kind)) {
      check_access(address, bytes, kind, frame, self);
    }
  }

  [[gnu::noinline]] static void check_access(Word address, Word bytes, Word kind, Word frame,
                                             Scheduler* self) noexcept {
    if (self->in_doubt_ && !self->settle()) self->abandon();
    const Actor actor = self->current().actor;
    const Verdict verdict = self->memory_.access(actor, address, bytes, kind);
    if (verdict == Verdict::sound && (kind & abi::kAtomicRead) != 0 && self->spin_.goes_on(address, bytes)) {
      self->blame_ = {actor, calls_of_frame(self->module_, frame),
                      "endless wait for another thread to change an atomic"};
      self->abandon();
    }
    if (verdict == Verdict::sound) return;
    self->blame_ = {actor, calls_of_frame(self->module_, frame)};
    if (verdict == Verdict::fault) self->abandon();
    self->in_doubt_ = true;
  }

  static Word on_question(abi::Question question, Word first, Word second, Word frame, Scheduler* self) noexcept {
    const unsigned thread = self->current().index;
    if (question == abi::kBuiltin) return self->grid_.builtin(static_cast<abi::Builtin>(first), second, thread);
    if (question == abi::kArgument) return self->memory_.argument(first);
    if (question == abi::kVariable) return self->memory_.variable(first);
    const char* const what = question == abi::kIndexFault      ? "array index out of range"
                             : question == abi::kDivisionFault ? "integer division by zero"
                                                               : "stack overflow";
    self->blame_ = {self->current().actor, calls_of_frame(self->module_, frame), what};
    self->abandon();
    return 0;
  }

  abi::Lane& current() const { return *reinterpret_cast<abi::Lane*>(link_.current); }

  // Never returns. Nothing may be thrown on a kernel's stack, so the scheduler throws once it is back on its own.
  void abandon() {
    abandoned_ = true;
    current().next = reinterpret_cast<Word>(&own_lane_);
    switch_lanes();
  }

  void switch_lanes() const { reinterpret_cast<void (*)(Word)>(link_.meet)(abi::kStep); }

  bool settle() {
    in_doubt_ = false;
    return memory_.settle() == Verdict::sound;
  }

  void run_group() {
    memory_.begin_group();
    spin_ = {};
    const unsigned threads = grid_.threads();
    for (unsigned i = 0; i < threads; ++i)
      lanes_[i] = {.stack = stacks_.prepare(i, link_.start, kernel_.entry), .index = i, .actor = actor_of(i)};
    do {
      for (unsigned first = 0; first < threads; first += 32) run_simd_group(first, std::min(threads - first, 32u));
    } while (pass_barrier(threads));
  }

  // Returns when every lane has finished or stands at a threadgroup barrier.
  void run_simd_group(unsigned first, unsigned count) {
    Lanes lanes{&lanes_[first], 0};
    for (unsigned i = 0; i < count; ++i) lanes.active |= lanes.all[i].operation != abi::kFinish ? 1u << i : 0;
    uint32_t chained = 0, waiting = 0;
    while (lanes.active != 0) {
      if (std::exchange(chained, lanes.active) != lanes.active) chain(lanes);
      link_.current = reinterpret_cast<Word>(&own_lane_);
      switch_lanes();
      if (abandoned_ || (in_doubt_ && !settle())) fail_as_blamed();

      if (job_.stepwise || !is_whole_matrix_operation(lanes)) {
        lanes.each([&](const abi::Lane& lane, int i) {
          waiting |= lane.operation != abi::kFinish && lane.operation != abi::kBarrier ? 1u << i : 0;
        });
        if (waiting == 0) return;
        lanes.active = hindmost({lanes.all, waiting});
        waiting &= ~lanes.active;
        if (waiting != 0 && !job_.stepwise) throw NeedsSteps();
      }
      execute(lanes, first / 32);
    }
  }

  void chain(const Lanes& lanes) {
    abi::Lane* last = &own_lane_;
    lanes.each([&](abi::Lane& lane, int) { std::exchange(last, &lane)->next = reinterpret_cast<Word>(&lane); });
    last->next = reinterpret_cast<Word>(&own_lane_);
  }

  // The fast path for the usual case, in which all lanes stopped at one call. It walks no stacks.
  static bool is_whole_matrix_operation(const Lanes& lanes) {
    if (lanes.active != ~0u || operation_of(lanes.all[0]) < abi::kMatrixLoad) return false;
    Word difference = 0;
    for (int i = 1; i < 32; ++i) difference |= return_address(lanes.all[i]) ^ return_address(lanes.all[0]);
    return difference == 0;
  }

  // The lanes that have come least far. Running them first makes lanes that have diverged meet again.
  uint32_t hindmost(const Lanes& lanes) const {
    const abi::Lane* least = &lanes.first();
    uint32_t found = 0;
    lanes.each([&](const abi::Lane& lane, int i) {
      if (!same_calls(module_, lane, *least)) {
        if (!comes_before(calls_of_lane(module_, lane), calls_of_lane(module_, *least))) return;
        least = &lane;
        found = 0;
      }
      found |= 1u << i;
    });
    return found;
  }

  void execute(const Lanes& lanes, unsigned simd_group) {
    const abi::Operation operation = operation_of(lanes.first());
    const bool in_step = job_.check != Check::strict;
    if (in_step) memory_.clock().fence_lanes(simd_group, ~0u);
    switch (operation) {
      case abi::kSimdBarrier: return memory_.clock().fence_lanes(simd_group, lanes.first().operands[0]);
      case abi::kShuffle: return shuffle(lanes);
      case abi::kFold: return fold(lanes);
      case abi::kBallot: return ballot(lanes);
      case abi::kMatrixMultiply:
        check_matrices(lanes, lanes.first().operands[3] != 0 ? 4 : 3);
        ++counts_.matrix_operations;
        return multiply_matrices(lanes);
      case abi::kMatrixLoad:
      case abi::kMatrixStore:
        check_transfer(lanes, simd_group, operation == abi::kMatrixLoad ? abi::kRead : abi::kWrite);
        if (in_step) memory_.clock().fence_lanes(simd_group, ~0u);
        return operation == abi::kMatrixLoad ? load_matrix(lanes) : store_matrix(lanes);
      default: return;
    }
  }

  // The first `count` operands are matrices, which the runtime is about to read and write on the kernel's behalf.
  void check_matrices(const Lanes& lanes, int count) const {
    if (lanes.active != ~0u) fail_at(lanes.first(), "a simdgroup_matrix operation needs all 32 lanes");
    Word stray = 0;
    for (int i = 0; i < 32; ++i) {
      for (int j = 0; j < count; ++j) stray |= off_stack(lanes.all[i], lanes.all[i].operands[j]);
    }
    if (stray != 0) fail_at(lanes.first(), "a simdgroup_matrix must be in a thread's own memory");
  }

  void check_transfer(const Lanes& lanes, unsigned simd_group, abi::Access kind) {
    check_matrices(lanes, 1);
    const Word* const operands = lanes.all[0].operands;
    Word difference = 0;
    for (int i = 1; i < 32; ++i) {
      for (int j = 1; j < 4; ++j) difference |= lanes.all[i].operands[j] ^ operands[j];
    }
    if (difference != 0) fail_at(lanes.first(), "the lanes disagree on where to load or store a matrix");
    const Word size = lanes.type(0) == abi::kFloat ? 4 : 2;
    const Actor actor = simd_group * 64 + kWholeGroup;
    if (memory_.access_rows(actor, operands[1], 8 * size, operands[2] * size, kind) == Verdict::sound) return;
    blame_ = {actor, calls_of_lane(module_, lanes.first())};
    fail_as_blamed();
  }

  // Returns false when the group has finished.
  bool pass_barrier(unsigned threads) {
    const auto end = lanes_.begin() + threads;
    const auto waits = [](const abi::Lane& lane) { return lane.operation == abi::kBarrier; };
    const auto leader = std::find_if(lanes_.begin(), end, waits);
    if (leader == end) return false;
    for (auto lane = lanes_.begin(); lane != end && job_.check != Check::off; ++lane) {
      if (same_calls(module_, *lane, *leader)) continue;
      // The optimiser may have duplicated one barrier of the source, so different addresses do not prove divergence.
      if (!job_.stepwise && waits(*lane)) throw NeedsSteps();
      const std::string state =
          waits(*lane) ? "waits at " + module_.locate(calls_of_lane(module_, *lane).span()) : "has returned";
      fail_at(*leader, concat("divergent barrier: thread ", lane->index, ' ', state));
    }
    memory_.clock().fence_group(leader->operands[0]);
    ++counts_.barriers;
    return true;
  }

  struct Blame {
    Actor actor = 0;
    Calls calls{};
    const char* what = nullptr;  ///< Null if the memory knows
  };

  [[noreturn]] void fail_as_blamed() const {
    if (!job_.stepwise && memory_.blames_lane_order()) throw NeedsSteps();
    fail(blame_, blame_.what != nullptr ? blame_.what : memory_.describe());
  }

  [[noreturn]] void fail_at(const abi::Lane& lane, const std::string& what) const {
    fail({lane.actor, calls_of_lane(module_, lane)}, what);
  }

  [[noreturn]] void fail(const Blame& blame, const std::string& what) const {
    throw std::runtime_error(concat(kernel_.name, ": ", what, "; in ", name_of_actor(blame.actor), " of group ",
                                    grid_.group_number(), ", at ", module_.locate(blame.calls.span())));
  }

  const Module& module_;
  abi::Link& link_;
  const Signature& kernel_;
  const Job& job_;
  Stacks& stacks_;
  Grid grid_;
  Memory memory_;
  std::vector<abi::Lane> lanes_;
  abi::Lane own_lane_{};  ///< The scheduler takes its turn after the last lane.
  Counts counts_;
  Blame blame_;
  Spin spin_;
  bool abandoned_ = false, in_doubt_ = false;
};

}  // namespace

std::optional<Counts> run(const Module& module, const Signature& kernel, const Job& job) {
  thread_local Stacks stacks;
  const std::lock_guard lock(module.mutex());
  return Scheduler(module, kernel, job, stacks).run();
}

}  // namespace foveal::metal_sim
