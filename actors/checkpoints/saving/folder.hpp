#pragma once

// A folder of checkpoints. A save is written to a draft, which gets its own name when all of it is on disk.
// All of these block.

#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/messages/error.hpp>

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

namespace troupe {

struct checkpoint {
  std::filesystem::path folder;
  manifest contents;
};

/// With a folder that means the same in every process and at any time. Throws if it is a URL. It does not
/// block.
[[nodiscard]] checkpoint_options settled(checkpoint_options options, disk& files);

/// Reads the manifest, and checks every file against it. Throws, naming the file, unless all are whole:
/// `errc::system` if one is there and cannot be read.
[[nodiscard]] checkpoint verify_checkpoint(disk& files, const std::filesystem::path& own_folder);

/// That of a checkpoint which `list_checkpoints` has given.
[[nodiscard]] std::int64_t step_of(const std::filesystem::path& own_folder);

/// Newest first.
[[nodiscard]] std::vector<std::filesystem::path> list_checkpoints(disk& files,
                                                                  const std::filesystem::path& folder);

[[nodiscard]] std::vector<std::filesystem::path> list_drafts(disk& files,
                                                             const std::filesystem::path& folder);

struct folder_survey {
  std::optional<checkpoint> newest;                              ///< That is whole.
  std::vector<std::pair<std::filesystem::path, error>> damaged;  ///< And newer than that.
  std::vector<std::filesystem::path> drafts;

  /// A line for each that is damaged, and for each draft.
  [[nodiscard]] std::vector<std::string> warnings() const;
};

/// Changes nothing. Throws if there are checkpoints and none is whole, or if one that counts cannot be read.
[[nodiscard]] folder_survey survey_folder(disk& files, const std::filesystem::path& folder);

/// The same for a folder that a running job may be pruning.
[[nodiscard]] folder_survey survey_while_written(disk& files, const std::filesystem::path& folder);

/// Its writer may live, and be about to publish it. That then happens whole or not at all.
void discard_draft(disk& files, const std::filesystem::path& draft);

/// Removes the drafts, and renames those that are damaged so that their steps can be saved again.
void tidy_folder(disk& files, const folder_survey& survey);

[[nodiscard]] std::filesystem::path draft_path(const std::filesystem::path& folder, std::int64_t step,
                                               std::uint64_t tag);

/// Writes the manifest into a draft whose other files are synced, and makes it a checkpoint, in place of any
/// of the same step. `confirm` is called between the last write and the first change outside the draft. A
/// writer that is frozen after that changes nothing once its successor has discarded the draft.
[[nodiscard]] std::filesystem::path publish_checkpoint(
    disk& files, const std::filesystem::path& draft, const manifest& contents,
    const std::function<void()>& confirm = [] {});

/// Removes all but the newest `keep` checkpoints, and the drafts of steps before that one. It goes on past
/// what it cannot remove, and gives those errors. It removes only what it has listed before a call of
/// `confirm`.
[[nodiscard]] std::vector<error> prune_folder(
    disk& files, const std::filesystem::path& folder, int keep, std::int64_t drafts_before,
    const std::function<void()>& confirm = [] {});

}  // namespace troupe
