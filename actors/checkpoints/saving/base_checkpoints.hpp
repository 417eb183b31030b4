#pragma once

#include <troupe/actors/checkpoints/saving/folder.hpp>
#include <troupe/messages/schemas/parameters.pb.h>

#include <deque>
#include <memory>
#include <mutex>

namespace troupe {

/// Chooses the *base* of each save: an earlier checkpoint, to which it leaves the rows that have not changed.
/// The new one gets links to the base's files, so each checkpoint's folder is whole by itself.
///
/// The base is the checkpoint before the last, so two in a row share no file, and one damaged file never
/// takes both. Any thread may call it.
class base_checkpoints {
public:
  struct base {
    checkpoint saved;
    std::uint64_t manifest_checksum;
    std::vector<std::int64_t> versions;  ///< By table: it has each row that has not changed since.
  };

  /// `keep` is that of the folder.
  explicit base_checkpoints(int keep) : distance_{keep > 1 ? 2U : 1U} {}

  /// Null if the next save is to write all rows.
  [[nodiscard]] std::shared_ptr<const base> for_next_save() const;
  void note(checkpoint published, std::span<const proto::Saved> parts);
  /// After a failure, or when the shards' values may not follow from those that were saved.
  void forget();

  /// Gives a draft the base's files, and lists them in its manifest. It blocks.
  static void lend_files(disk& files, const base& from, const std::filesystem::path& draft,
                         manifest& contents);

private:
  std::size_t distance_;
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<const base>> last_;  // Null for one that is not worth building on.
};

}  // namespace troupe
