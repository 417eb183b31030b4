#pragma once

// What goes into the records of a job's log.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <vector>

namespace troupe {

/// All that the head's own settings say.
[[nodiscard]] proto::JobRecord outline_record(node_core& head);

/// With an address that still holds when the head is elsewhere.
void add_member(proto::JobRecord& record, proto::Member member);

/// Those who may follow the record's head, in the order in which they try: launchers first, and the head's
/// own host last.
[[nodiscard]] std::vector<std::uint64_t> heirs_in_order(const proto::JobRecord& record);

/// The first record of the next head, but for that head itself. It drops the process that held the last, so
/// two heirs that cannot reach each other do not take the role from each other for ever.
[[nodiscard]] proto::JobRecord next_term(proto::JobRecord record, const error& cause);

}  // namespace troupe
