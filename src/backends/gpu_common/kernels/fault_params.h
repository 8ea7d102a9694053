// The fault log, in which kernels report values in the caller's tensors that are out of range. The host, CUDA and Metal
// all compile this file.
//
// The log is an array of Fault in memory that the host reads without waiting for the GPU. The header of its first entry
// is a flag, which says that another entry has been filled. Records of kFaultsPerRecord entries follow. Calls take the
// records in turn, so one call's fault does not overwrite the next one's, and no kernel has to search or count.
#pragma once

#if !defined(__METAL_VERSION__) && !defined(__CUDACC__)
#define FV_ON_HOST
namespace foveal::gpu::abi {
#endif

enum Argument : int {
  kCuSeqlensQ = 1,
  kCuSeqlensK,
  kKeyStart,
  kKeyEnd,
  kQOffset,
  kSlotMapping,
  kBlockMapping,
  kPositions,
  kBlockTable,
  kSeqLens,
  kKScale,
  kVScale,
  kBlockClash,  // a block that block_mapping writes, and also reads or writes again
  kBlockMask,   // a count or an index in a BlockMask's lists. The place is the row of blocks.
  kIndices,     // a chosen key. The place is the query's token if packed, and else batch * seq_q + query.
  kFunction     // Variant::fault holds. The place is the query, and the value the key.
};

enum : int { kFaultRecords = 1024, kFaultsPerRecord = 8, kFaultEntries = 1 + kFaultRecords * kFaultsPerRecord };

// The fields of a header, by their lowest bits. A call's fault tag is a header with no argument.
enum : int {
  kClaimedBit = 0,     // always set. On Metal it stands alone while a thread fills the entry.
  kCapturedBit = 1,    // set if the call is part of a CUDA graph, whose replays all have one tag
  kArgumentShift = 2,  // the Argument
  kOperationShift = 7,
  kSerialShift = 12  // the low bits of the call's number
};

// Positive normal float32 numbers have these bits. Only they may scale a cache.
enum : int { kLeastScaleBits = 0x00800000, kMostScaleBits = 0x7f7fffff };

#ifdef __METAL_VERSION__
typedef metal::atomic_uint AtomicWord;
#else
using AtomicWord = unsigned;
#endif

struct Fault {
  AtomicWord header;     // zero if the entry is free
  AtomicWord place;      // in the argument's tensor
  AtomicWord low, high;  // the halves of the value; for a scale, its bits and zero
};

#ifdef FV_ON_HOST
#undef FV_ON_HOST
}  // namespace foveal::gpu::abi
#endif
