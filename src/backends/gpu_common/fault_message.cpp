#include "backends/gpu_common/fault_message.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <stdexcept>
#include <tuple>

#include "base/text.h"
#include "problem/problem.h"

namespace foveal::gpu {
namespace {

constexpr size_t kMostLines = 32;

bool is_scale(const LoggedFault& fault) { return fault.argument == abi::kKScale || fault.argument == abi::kVScale; }
bool is_out_of_range(const LoggedFault& fault) { return !is_scale(fault) && fault.argument != abi::kBlockClash; }

struct Words {
  const char* name;
  std::string rule;
  const char* outcome = "the rows that depend on such an entry are NaN";
};

Words words_for(const LoggedFault& fault) {
  constexpr const char* kBoundaries = "lie from 0 to the number of tokens and must not fall";
  switch (fault.argument) {
    case abi::kCuSeqlensQ: return {"cu_seqlens_q", kBoundaries};
    case abi::kCuSeqlensK: return {"cu_seqlens_k", kBoundaries};
    case abi::kKeyStart: return {"key_start", "lie from 0 to seq_k"};
    case abi::kKeyEnd: return {"key_end", "lie from 0 to seq_k"};
    case abi::kQOffset: return {"q_offset", concat("lie from ", -kMaxLength, " to ", kMaxLength)};
    case abi::kSlotMapping:
      return {"slot_mapping", "lie below the caches' number of slots", "no token with such a slot was written"};
    case abi::kBlockMapping:
      return {"block_mapping", "lie from 0 to below the cache's number of blocks", "no such pair was copied"};
    case abi::kPositions:
      return {"positions", "lie from 0 to below the tables' number of rows",
              "the output of such a token is NaN, and it was not cached"};
    case abi::kBlockTable: return {"block_table", "lie from 0 to below the caches' number of blocks"};
    case abi::kSeqLens: return {"seq_lens", "lie from 0 to the slots in a row of block_table"};
    case abi::kKScale:
    case abi::kVScale:
      return {fault.argument == abi::kKScale ? "k_scale" : "v_scale", "be positive and finite in float32",
              fault.operation == "paged_attention" ? "the output of a head with such a scale is NaN"
                                                   : "no head with such a scale was written to that cache"};
    case abi::kBlockClash:
      return {"block_mapping", "not have a destination twice, nor one that is also a source",
              "the blocks that such pairs write are undefined"};
    case abi::kBlockMask:
    case abi::kIndices:
    case abi::kFunction: break;
  }
  return {"an argument", "be in range"};
}

std::string describe(const LoggedFault& fault) {
  const std::string call =
      concat(fault.operation, " on ", fault.device, fault.captured ? ", in one or more replays of a CUDA graph" : "");
  if (fault.argument == abi::kFunction) {
    return concat(call, ": ", variant::describe_fault(fault.place, fault.value), "; that row's results are undefined");
  }
  if (fault.argument == abi::kBlockMask) {
    return concat(call, ": block_mask's counts must fit its lists, and its indices its blocks, but row ", fault.place,
                  " had ", fault.value, "; the results of that row of blocks are undefined");
  }
  if (fault.argument == abi::kIndices) {
    return concat(
        call,
        ": indices must lie below the sequence's keys, counted in blocks of index_block, but the list of query row ",
        fault.place, " had ", fault.value, "; that row's results are undefined");
  }
  const Words words = words_for(fault);
  const std::string value =
      is_scale(fault) ? concat(std::bit_cast<float>(static_cast<uint32_t>(fault.value))) : concat(fault.value);
  return concat(call, ": ", words.name, " must ", words.rule, ", but ", words.name, '[', fault.place, "] was ", value,
                "; ", words.outcome);
}

/// A line for each fault. Calls that have the same fault, as the layers of a model do, share its line.
std::string list(const std::vector<LoggedFault>& faults) {
  std::vector<std::string> lines;
  std::map<std::string, size_t> calls;
  for (const LoggedFault& fault : faults) {
    if (std::string line = describe(fault); ++calls[line] == 1) lines.push_back(std::move(line));
  }
  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostLines); ++i) {
    const size_t count = calls[lines[i]];
    text += concat("\n  ", lines[i], count > 1 ? concat(" (in ", count, " calls)") : "");
  }
  if (lines.size() > kMostLines) text += concat("\n  and ", lines.size() - kMostLines, " more");
  return text;
}

}  // namespace

void throw_faults(std::string_view thrower, std::vector<LoggedFault> faults, std::string_view remark) {
  if (faults.empty()) return;
  std::ranges::sort(faults, {},
                    [](const LoggedFault& fault) { return std::tuple(fault.call, fault.argument, fault.place); });
  std::set<uint64_t> calls;
  for (const LoggedFault& fault : faults) calls.insert(fault.call);
  const std::string message =
      concat(thrower, ": ", calls.size() == 1 ? "an earlier call" : concat(calls.size(), " earlier calls"),
             " on a GPU had a bad value in a tensor", list(faults), remark.empty() ? "" : "\n", remark);
  if (std::ranges::any_of(faults, is_out_of_range)) throw std::out_of_range(message);
  throw std::invalid_argument(message);
}

}  // namespace foveal::gpu
