#pragma once

// A job's log: numbered records in a folder of checkpoints, of which the newest says who is the head and who
// is a member. Only one writer can make a record of a given number, so the log settles who has the role.
// A listing of the folder may be out of date, as on NFS: that can delay a write, and never makes one wrong.
//
// The functions that take a disk block.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/disk.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace troupe {

struct log_entry {
  std::filesystem::path folder;
  std::int64_t number = 0;  ///< 0 if the folder has no log.
  proto::JobRecord record;  ///< One that a crash has torn reads as closed.
};

[[nodiscard]] log_entry read_newest(disk& files, const std::filesystem::path& folder);

/// The newest record in the first of a job's folders whose log is open.
[[nodiscard]] std::optional<log_entry> read_newest(disk& files, const proto::LogPlace& place);

/// Returns false if another record follows `last` already.
[[nodiscard]] bool write_after(disk& files, const log_entry& last, const proto::JobRecord& record);

/// What a log says of a head.
enum class tenure : std::uint8_t {
  holds,
  deposed,  ///< Its job has another head.
  evicted,  ///< The folder is another job's.
};

/// `own` is a record of the head in question.
[[nodiscard]] tenure tenure_in(const log_entry& newest, const proto::JobRecord& own);

/// Writes `own` if its head still holds the log.
[[nodiscard]] tenure append_record(disk& files, const std::filesystem::path& folder,
                                   const proto::JobRecord& own);

/// Writes the newest record again if it is of the head of `own`. That proves the role where reading would
/// not.
[[nodiscard]] tenure repeat_record(disk& files, const std::filesystem::path& folder,
                                   const proto::JobRecord& own);

/// Whether the folder is there without a record, as when a save has made it again after it was moved.
[[nodiscard]] bool lacks_log(disk& files, const std::filesystem::path& folder);

/// It needs no room on the disk.
void remove_log(disk& files, const std::filesystem::path& folder);

// A job that wants the folder leaves a *knock*, which a head that lives soon removes.
void knock(disk& files, const std::filesystem::path& folder);
[[nodiscard]] bool has_knock(disk& files, const std::filesystem::path& folder);
void remove_knock(disk& files, const std::filesystem::path& folder);

/// Where another host reaches the head.
[[nodiscard]] std::string head_address_in(const proto::JobRecord& record);

/// Whether the member is in the head's own process.
[[nodiscard]] inline bool holds_head_of(const proto::JobRecord& record, const proto::Member& member) {
  const proto::Member& head = record.head();
  return member.pid() == head.pid() && member.process() == head.process() && member.host() == head.host();
}

}  // namespace troupe
