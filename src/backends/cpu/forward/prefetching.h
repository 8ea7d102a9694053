// What the prefill families prefetch as they compute. With short sequences, waiting for a work tile's inputs and its
// output would otherwise take much of the time.
#pragma once

#include "backends/cpu/forward/mainloop.h"

namespace foveal::cpu {

void prefetch_block(Mainloop& loop, const KvBlock& block);

/// The next work tile's first inputs, and this one's output unless it has a PanelStream. Only the first call counts.
void prefetch_next_work(Mainloop& loop);

/// With a PanelStream, what one key block's steps will load and store, in the order that they do: the queries in the
/// first block, and the output of the rows that end.
void prefetch_panels(Mainloop& loop, bool first_block, Range ending);

}  // namespace foveal::cpu
