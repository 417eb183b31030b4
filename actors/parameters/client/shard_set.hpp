#pragma once

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/placement/routes.hpp>
#include <troupe/actors/parameters/shard/exchange.hpp>
#include <troupe/actors/parameters/shard/shard.hpp>
#include <troupe/runtime/os/segment.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

namespace troupe {

class link;

/// All shards of a service as one client sees them in one generation. It cuts a request into their parts, and
/// joins their answers. Its functions need the node's loop lock.
class shard_set : public std::enable_shared_from_this<shard_set> {
public:
  struct member {
    shard_actor actor;
    std::uint64_t node;
    std::string label;  ///< Such as "rank 2", or an address.
  };

  using reply = result<message<proto::Exchanged>>;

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
    std::vector<array> values;                  ///< One for each parameter, lent until the future is ready.
    std::optional<proto::StoredValues> stored;  ///< Or else a checkpoint,
    std::filesystem::path served;               ///< or what a read-only service shows,
    std::vector<array> state;                   ///< and what goes from there to every client.
  };

  /// Initialises the shards, whose nodes are `hosts`. It fills in the service's id, trainers and placement.
  [[nodiscard]] future<void> install(proto::Service service, std::span<const proto::Member> hosts,
                                     std::int64_t term, const source& from);

  /// Learns of a service that another client installs. Unless it may `wait`, it fails before that.
  [[nodiscard]] future<void> describe(bool wait);

  /// Turns to a generation of a service, whose shards are those of its places.
  void move_to(message<proto::Service> next, int trainer);
  /// Waits until a shard knows a later generation, and turns to it.
  [[nodiscard]] future<void> follow();
  /// For a client of another job, which nobody links to a shard that has joined. It fails as a loss does.
  [[nodiscard]] future<void> reach_newcomers();

  [[nodiscard]] std::int64_t generation() const { return service_.body.generation().number(); }
  [[nodiscard]] bool is_described() const noexcept { return pieces_ != nullptr; }

  /// The functions below need it to be described.
  [[nodiscard]] const message<proto::Service>& service() const noexcept { return service_; }
  [[nodiscard]] const catalog& contents() const noexcept { return pieces_->contents(); }
  [[nodiscard]] const piece_map& pieces() const noexcept { return *pieces_; }
  [[nodiscard]] std::vector<member> owners() const;

  /// Whether bytes for some shard have to cross a network.
  [[nodiscard]] bool is_far() const;

  /// The GPU whose memory this node's own shard uses in place, if there is one.
  [[nodiscard]] array_copier::place local_gpu();

  /// Gradients and targets may be on a GPU. An early push lists the pieces that it brings, and a closing one
  /// those that it leaves out. The answer has an array for each span that was pulled, which is its target or
  /// one that arrived whole; or each table's rows; or the keys that were listed.
  ///
  /// The set holds the lent arrays and `kept` until every shard has answered. A loss in a service with a
  /// controller is reported only then, so that the request can be made again. Returns what says whom it waits
  /// for.
  std::function<std::string()> start(exchange whole, std::shared_ptr<const void> kept,
                                     std::function<void(reply)> on_end);
  /// The same with the usual time limit.
  [[nodiscard]] future<message<proto::Exchanged>> send(exchange whole,
                                                       std::shared_ptr<const void> kept = nullptr);

  /// Ready when the shards have been sent the verdict on every push that needs one.
  [[nodiscard]] future<void> votes_carried();

  /// Owner i carries out `orders[i]`, in turn with this trainer's requests. The future is ready when all have
  /// ended, also if one has failed.
  [[nodiscard]] future<std::vector<proto::Saved>> save(std::span<const proto::Save> orders);

private:
  struct transfer;

  [[nodiscard]] link* link_to(const member& shard) const;
  [[nodiscard]] bool is_out_of_reach(const member& shard) const {
    return is_guest_ && link_to(shard) == nullptr;
  }
  [[nodiscard]] bool can_lend(const member& shard, std::span<const array> arrays) const;
  [[nodiscard]] bool is_within_reach(const member& shard, const array_view& memory);
  [[nodiscard]] array beyond_recall(array part) const;
  [[nodiscard]] std::vector<array> stage(const member& shard, std::vector<array> parts, transfer& whole);
  void adopt(message<proto::Service> described);
  void take_service(message<proto::Service> next);
  [[nodiscard]] array pick_rows(const array& all, std::span<const std::int64_t> rows);
  [[nodiscard]] exchange part_for(const route& way, transfer& whole);
  void add_push(exchange& part, const route& way, transfer& whole);
  void add_overwrites(exchange& part, const exchange& all) const;
  void add_pull(exchange& part, const route& way, transfer& whole);
  void add_tables(exchange& part, int shard, transfer& whole);
  [[nodiscard]] bool concerns(const exchange& part, int shard) const;
  void take_answer(transfer& whole, int way, reply answer) const;
  void carry_votes(const proto::Push& push);
  [[nodiscard]] message<proto::Exchanged> join(const transfer& whole) const;
  [[nodiscard]] array join_rows(const transfer& whole, int number) const;

  std::shared_ptr<node> home_;
  array_copier copier_;
  std::optional<array_copier::place> local_gpu_;
  std::vector<member> shards_;
  int trainer_;
  int trainers_;
  bool is_guest_;
  message<proto::Service> service_;
  std::shared_ptr<const piece_map> pieces_;
  routes routes_;
  std::vector<int> owners_;
  int votes_under_way_ = 0;
  std::vector<promise<>> awaiting_votes_;
  buffer_pool row_buffers_ = make_pool();
  buffer_pool gpu_stand_ins_ = make_pool();
  std::vector<segment_loan> borrowed_;
};

}  // namespace troupe
