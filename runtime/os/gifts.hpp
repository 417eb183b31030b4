#pragma once

// A *gift* is an array in shared memory that becomes its receiver's own, so that filling it is the only copy.
// The receiver may write to it, and keep it beyond the giver's end. When it drops the array it clears a flag
// in front of it, and the giver uses the memory again.

#include <troupe/messages/arrays/buffer_pool.hpp>
#include <troupe/runtime/os/segment.hpp>

namespace troupe {

/// A smaller array stays in the caches on its way through a lane.
inline constexpr std::int64_t least_gift_bytes = std::int64_t{64} << 10;

/// Its arrays are gifts, unless receivers hold all of those. Each may be sent once, and not be used after.
[[nodiscard]] buffer_pool make_gift_pool(segment_table& segments);

/// Call it before the peer hears of the gift.
void mark_given(const segment& gift);

/// The array in a peer's segment. A process that holds many gifts gets a copy.
[[nodiscard]] array accept_gift(std::shared_ptr<const mapping> gift, array_spec spec);

}  // namespace troupe
