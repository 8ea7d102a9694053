// Each thread keeps the variants that it lowered last. They are found by their form, and given each call's own numbers,
// tensors and ranges, so a model needs one for each function, however its lengths grow.
#include <algorithm>

#include "variant/lower.h"

namespace foveal::variant {
namespace {

constexpr size_t kMostEntries = 64, kMostSteps = 1 << 18;

/// A term never changes, and while it is held no other can have its address.
bool is_same(const std::optional<Expression>& held, const Expression* given) {
  return held ? given != nullptr && &held->term() == &given->term() : given == nullptr;
}

std::optional<Expression> hold(const Expression* given) {
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

struct Entry {
  std::string form;
  Variant variant;
  RangeTrace trace;
  /// The expressions that `variant` has its numbers and tensors from, if the last call was a forward one.
  std::optional<Expression> score_mod, mask_mod;

  bool is_ready_for(const Expression* score, const Expression* mask, const Extents& extents) const {
    return (score_mod || mask_mod) && is_same(score_mod, score) && is_same(mask_mod, mask) &&
           variant.extents == extents;
  }

  /// Takes the extents, numbers and tensors of `call`, unless they need another graph.
  bool take(Variant& call) {
    const bool same_ranges = call.extents == variant.extents &&
                             std::ranges::equal(call.numbers, variant.numbers, {}, &Number::integer, &Number::integer);
    score_mod = mask_mod = std::nullopt;
    if (!same_ranges) {
      if (!trace.replay(call)) return false;
      for (Function* function : variant.functions()) copy_ranges(*function);
    }
    variant.extents = call.extents;
    variant.numbers = std::move(call.numbers);
    variant.tensors = std::move(call.tensors);
    return true;
  }

  void copy_ranges(Function& function) const {
    for (size_t id = 0; id < function.nodes.size(); ++id) {
      const Node& origin = trace.nodes[function.origins[id]];
      function.nodes[id].low = origin.low;
      function.nodes[id].high = origin.high;
    }
  }
};

/// The most recently used come first.
using Entries = std::vector<std::shared_ptr<Entry>>;

void drop_oldest(Entries& entries) {
  size_t kept = 1, steps = 0;
  for (; kept < std::min(entries.size(), kMostEntries); ++kept) {
    steps += entries[kept]->trace.steps.size() + entries[kept]->trace.nodes.size();
    if (steps > kMostSteps) break;
  }
  entries.resize(kept);
}

}  // namespace

std::shared_ptr<const Variant> lower_cached(std::string_view operation, const Expression* score_mod,
                                            const Expression* mask_mod, const Extents& extents,
                                            std::optional<std::span<const WantedGradient>> wanted) {
  thread_local Entries entries;
  // An entry that is held elsewhere is in use by a call that this one is nested in.
  const auto bring_to_front = [&](const auto& suits) {
    const auto found = std::ranges::find_if(
        entries, [&](const std::shared_ptr<Entry>& entry) { return entry.use_count() == 1 && suits(*entry); });
    if (found == entries.end()) return false;
    std::rotate(entries.begin(), found, found + 1);
    return true;
  };
  if (wanted || !bring_to_front([&](Entry& entry) { return entry.is_ready_for(score_mod, mask_mod, extents); })) {
    Variant call = {.extents = extents};
    const Outline outline = outline_of(operation, score_mod, mask_mod, wanted, call);
    if (!bring_to_front([&](Entry& entry) { return entry.form == outline.form && entry.take(call); })) {
      RangeTrace trace = add_functions(outline, call);
      entries.insert(entries.begin(), std::make_shared<Entry>(Entry{outline.form, std::move(call), std::move(trace)}));
      drop_oldest(entries);
    }
    if (!wanted) {
      entries.front()->score_mod = hold(score_mod);
      entries.front()->mask_mod = hold(mask_mod);
    }
  }
  return {entries.front(), &entries.front()->variant};
}

}  // namespace foveal::variant
