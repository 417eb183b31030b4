#pragma once

// What a program that starts and ends processes asks of its node. Call these without the loop lock.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>
#include <troupe/runtime/node/succession.hpp>

namespace troupe {

/// Tells membership that a process has ended. This one may also be called with the lock.
void report_exit(node& home, int rank, std::int64_t pid, const std::string& how);

/// Has membership drop a member whose program is stuck, and its launcher kill it. Also with the lock.
void report_hung(node& home, const proto::Member& member, const std::string& reason);

/// Who has gone, earliest first.
[[nodiscard]] proto::Departures list_departures(node& home);

/// The launcher's ranks, once all the hosts that the job starts on have asked.
[[nodiscard]] proto::Reserved reserve_ranks(node& home, proto::Reserve request);

/// Makes a launcher that has joined an heir to the role of head.
void stand_by(node& home, succession::hooks hooks);

/// In a rank that holds the job's head, that node. Its end waits for the other ranks.
[[nodiscard]] std::optional<node> take_held_head(node& home);

}  // namespace troupe
