#pragma once

// How a job comes to be the one that writes a folder, and makes sure that it still is. All but `close_log`
// block.

#include <troupe/messages/schemas/membership.pb.h>
#include <troupe/runtime/node.hpp>

#include <filesystem>
#include <memory>
#include <string>

namespace troupe {

/// Null if anyone holds the folder's lock, this process too.
[[nodiscard]] std::shared_ptr<void> try_to_lock(disk& files, const std::filesystem::path& folder);

/// Gives the folder's lock, and throws if another job lives there. A lock alone does not tell: the members of
/// a job whose head has died may be about to go on, and NFS keeps the lock of a dead host. The log does.
[[nodiscard]] std::shared_ptr<void> claim_folder(node& home, const std::filesystem::path& folder);

/// The same for a run on the job's head, which keeps its log there from now on. A folder that an earlier head
/// had for that run is this one's at once.
[[nodiscard]] std::shared_ptr<void> claim_folder(node& head, const proto::JobRecord::Folder& folder);

/// Ready when the run's folder, if it has one, says that the job has let go of it. With no run, all do.
[[nodiscard]] future<void> close_log(node& head, const std::string& run = {});

enum class proof : std::uint8_t {
  reading,  ///< For a change that does no harm if the disk's cache has hidden a successor.
  writing,
};

/// Throws if the folder's log names a later head, or another job.
void confirm_role(node& head, const std::filesystem::path& folder, proof by);

}  // namespace troupe
