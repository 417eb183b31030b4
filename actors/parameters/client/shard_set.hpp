#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/runtime/os/segment.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

class link;

/// All shards of a service as one client sees them. It cuts a request into their pieces, and joins their
/// answers. Its functions need the node's loop lock.
class shard_set : public std::enable_shared_from_this<shard_set> {
public:
  struct member {
    shard_actor actor;
    std::uint64_t node;
    std::string label;  ///< Such as "rank 2", or an address.
  };

  /// `trainer` is -1 for a client that only pulls.
  shard_set(node& home, std::vector<member> shards, int trainer, int trainers);

  [[nodiscard]] node& home() const;
  [[nodiscard]] std::span<const member> members() const noexcept { return shards_; }
  [[nodiscard]] int trainers() const noexcept { return trainers_; }
  [[nodiscard]] int trainer() const noexcept { return trainer_; }

  /// A caller's memory as an array to send, if no copy would serve better: it is in a segment, or every shard
  /// is behind a stream. Call `end_borrowing` before the caller has it back.
  [[nodiscard]] std::optional<array> borrow(const array_view& memory);

  /// Unless all shards have `answered`, it leaves them a copy of what was borrowed.
  void end_borrowing(bool answered);
  [[nodiscard]] bool has_borrowed() const noexcept { return !borrowed_.empty(); }

  /// Buffers that the shards of this host can use in place. The set must outlive the pool.
  [[nodiscard]] buffer_pool make_pool() const;

  /// Where a new service's values come from.
  struct source {
    std::vector<array> values;       ///< One for each parameter, lent until the future is ready. Or else:
    std::vector<std::string> files;  ///< Those of a checkpoint's shards,
    std::vector<std::int64_t> versions;
    std::vector<array> state;  ///< and what goes to every client.
  };

  /// Initialises the shards. It fills in the service's id and its numbers of shards and trainers.
  [[nodiscard]] future<void> install(proto::Service service, std::int64_t term, const std::string& device,
                                     const source& from);

  /// Learns of a service that another client installs. Unless it may `wait`, it fails before that.
  [[nodiscard]] future<void> describe(bool wait);

  /// Turns to a generation of a service, whose shards are those of its places. Answers from earlier ones are
  /// ignored from now on.
  void move_to(message<proto::Service> next, int trainer);
  /// Waits until a shard knows a later generation than that, and turns to it.
  [[nodiscard]] future<void> follow(std::uint64_t stale_service);

  /// The functions below need one of those to have succeeded.
  [[nodiscard]] bool is_described() const noexcept { return contents_ != nullptr; }
  [[nodiscard]] const message<proto::Service>& service() const noexcept { return service_; }
  [[nodiscard]] const std::shared_ptr<const catalog>& contents() const noexcept { return contents_; }

  /// The GPU whose memory this node's own shard uses in place, if there is one.
  [[nodiscard]] array_copier::place local_gpu();

  /// Gradients and targets may be on a GPU. The answer has an array for each span that was pulled, which is
  /// its target or one that arrived whole; or the rows. The set holds the lent arrays and `kept` until every
  /// shard has answered, even if the future is dropped.
  [[nodiscard]] future<message<proto::Exchanged>> send(exchange whole,
                                                       std::shared_ptr<const void> kept = nullptr);

  /// Ready when the shards have been sent the verdict on every push that needs one.
  [[nodiscard]] future<void> votes_carried();

  /// Shard i writes `files[i]`. The future is ready when all have ended, also if one has failed.
  [[nodiscard]] future<std::vector<proto::Saved>> save(std::span<const std::filesystem::path> files,
                                                       std::int64_t after_push);

  /// Ready when every shard has taken the snapshot and its copy is whole. Gives the highest version.
  [[nodiscard]] future<std::int64_t> capture(proto::Capture request);

private:
  struct transfer;

  [[nodiscard]] link* link_to(const member& shard) const;
  [[nodiscard]] bool can_lend(const member& shard, std::span<const array> arrays) const;
  [[nodiscard]] bool is_within_reach(const member& shard, const array_view& memory);
  [[nodiscard]] array beyond_recall(array piece) const;
  [[nodiscard]] std::vector<array> stage(const member& shard, std::vector<array> pieces, transfer& whole);
  void adopt(message<proto::Service> described);
  [[nodiscard]] array pick_rows(const array& all, std::span<const std::int64_t> rows);
  [[nodiscard]] exchange piece_for(int shard, transfer& whole);
  void carry_votes(std::int64_t push);
  [[nodiscard]] message<proto::Exchanged> join(const transfer& whole) const;

  std::shared_ptr<node> home_;
  array_copier copier_;
  std::optional<array_copier::place> local_gpu_;
  std::vector<member> shards_;
  int trainer_;
  int trainers_;
  message<proto::Service> service_;
  std::shared_ptr<const catalog> contents_;
  std::vector<range> held_;
  int votes_under_way_ = 0;
  std::vector<promise<>> awaiting_votes_;
  buffer_pool row_buffers_ = make_pool();
  buffer_pool gpu_stand_ins_ = make_pool();
  std::vector<segment_loan> borrowed_;
};

}  // namespace troupe
