#pragma once

#include <troupe/actors/checkpoints/options.hpp>
#include <troupe/actors/checkpoints/saving/base_checkpoints.hpp>
#include <troupe/actors/parameters/client/shard_set.hpp>
#include <troupe/runtime/membership/folder_claim.hpp>

#include <atomic>
#include <memory>
#include <mutex>

namespace troupe {

/// A job's writer of a folder of checkpoints, which holds its lock. It lives with a training run's director,
/// or with the client that initialises the shards. Other clients have writers that share its claim, and the
/// first of those to save after it has gone takes the lock. Its functions need the node's loop lock, and
/// leave the disk to other threads.
class checkpoint_writer : public std::enable_shared_from_this<checkpoint_writer> {
public:
  /// With `log`, it is a director's, and the job keeps its log in the folder.
  checkpoint_writer(node& home, checkpoint_options options,
                    std::optional<proto::JobRecord::Folder> log = std::nullopt);

  /// A writer that shares the claim of the one that gave `folder`. It needs no `open`.
  [[nodiscard]] static std::shared_ptr<checkpoint_writer> share(node& home,
                                                                const proto::Service::Folder& folder,
                                                                const proto::Catalog& contents);
  [[nodiscard]] proto::Service::Folder claim() const;

  /// Locks the folder, and finds its newest whole checkpoint. It may be repeated, to look again.
  [[nodiscard]] future<void> open();
  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return options_.folder; }
  /// Fails, naming the node, unless each of these shards sees the same folder.
  [[nodiscard]] future<void> check_seen_by(std::span<const shard_set::member> shards) const;
  /// Of saves that a loss has cut short. Call it when none is under way.
  [[nodiscard]] future<void> remove_drafts();

  /// Null if the folder had none.
  [[nodiscard]] const manifest* found() const { return survey_.newest ? &survey_.newest->contents : nullptr; }

  /// Of the checkpoint that was found or last saved, or -1.
  [[nodiscard]] std::int64_t newest_step() const noexcept { return newest_step_; }

  /// Says what this run is. Throws if the checkpoint that was found has another catalog or other settings.
  void expect(const proto::Catalog& wanted, std::int64_t slices, run_settings settings);

  /// After that, gives what the shards start from: that checkpoint, or else `first_values`. It also tidies
  /// the folder, and warns of what it finds there.
  [[nodiscard]] future<shard_set::source> resume(std::vector<array> first_values);

  /// A checkpoint whose shards' files are being written.
  struct draft {
    std::int64_t step;
    std::filesystem::path folder;
    future<std::vector<proto::Saved>> written;
    bool when_all_have_left = false;  ///< The shards then say which step it is.
    std::shared_ptr<const base_checkpoints::base> base;
  };

  /// The shards copy their values in turn with the set's other requests, and write them meanwhile.
  [[nodiscard]] draft start_save(shard_set& shards, std::int64_t step, bool when_all_have_left) const;

  /// `state` has the user's bytes, a list of float64 of Troupe's own, and any streams' positions. Gives the
  /// checkpoint's folder. After a failure the draft is gone, and the earlier checkpoints are as they were.
  [[nodiscard]] future<std::filesystem::path> finish_save(draft started, std::vector<array> state);

private:
  void lock(disk& files);
  void write_probe(disk& files) const;
  /// Throws unless the folder at its path is still this job's, or is free to become that.
  void confirm_claim(disk& files);
  void confirm_role(proof by) const;
  void prune(disk& files, std::int64_t drafts_before) const;
  [[nodiscard]] std::int64_t step_to_publish(disk& files, std::int64_t step, bool is_last,
                                             std::span<const proto::Saved> saved) const;
  [[nodiscard]] manifest describe(std::int64_t step, std::span<const proto::Saved> saved) const;

  std::shared_ptr<node> home_;
  checkpoint_options options_;
  std::optional<proto::JobRecord::Folder> log_;
  std::mutex lock_mutex_;  // A client's saves may end at the same time.
  std::shared_ptr<void> lock_;
  bool has_claimed_ = false;
  std::atomic<int> saves_under_way_ = 0;
  folder_survey survey_;
  base_checkpoints bases_{options_.keep};
  std::string token_;  // What the probe holds. All heads of a job have the same.
  std::optional<catalog> contents_;
  std::int64_t slices_ = 0;
  run_settings settings_;
  std::vector<std::int64_t> versions_;  // Of the checkpoint that was found.
  std::atomic<std::int64_t> newest_step_ = -1;
  std::atomic<std::int64_t> newest_updates_ = 0;  // The sum of its versions.
};

}  // namespace troupe
