#pragma once

#include <troupe/actors/parameters/shard/relay.hpp>
#include <troupe/actors/parameters/shard/round_protocol.hpp>
#include <troupe/actors/parameters/shard/step_protocol.hpp>
#include <troupe/actors/parameters/shard/sum_protocol.hpp>

#include <deque>

namespace troupe {

/// The part of a shard actor that serves one initialisation, through all its generations. It gives the
/// holder's time first to what other owners have sent, then to copies for learners, then to its relay,
/// and then to the generation's protocol.
class shard_engine {
public:
  /// Fills in the values of the pieces that are listed. It runs on another thread.
  using loader = std::function<void(const shard_layout&, shard_values<row_store>&)>;

  /// The pieces that the shard in that place holds, or only those that it owns. Both rise. A dense
  /// piece whose sums are returned has an owner, and nobody holds it.
  [[nodiscard]] static std::vector<int> pieces_at(const proto::Service& service, int place, bool only_owned);

  [[nodiscard]] static future<device> open_device(actor_context& self, const proto::Service& service,
                                                  bool stands_in);

  /// Ready when it serves the order's generation. Without `load` it starts with no pieces.
  [[nodiscard]] static future<std::shared_ptr<shard_engine>> start(actor_context& self,
                                                                   const proto::Resume& order, loader load);

  shard_engine(actor_context& self, piece_holder::setup given);

  [[nodiscard]] const proto::Service& service() const noexcept { return service_; }
  [[nodiscard]] record_log& records() noexcept { return holder_.records(); }

  /// These throw to refuse, as does `rounds` in a service that commits steps.
  void take(message<proto::Exchange> arrived, const deferred<proto::Exchanged>& call);
  void take(message<proto::Sums> sums, const deferred<>& call);
  void take(const message<proto::Copy>& copy, const deferred<>& call);
  void take(const proto::AskVote& asked, const deferred<proto::Vote>& call);
  void take(const proto::Relayed& receipt) { steps_.take(receipt); }
  void await_copies(const deferred<>& call);

  /// For a read-only service. It goes on serving while it loads, and then changes all its pieces at once.
  [[nodiscard]] future<void> reload(std::int64_t step, loader load);

  /// Call `advance` after changing them.
  [[nodiscard]] round_table& rounds();
  void advance();

  /// Starts nothing more of its own. When all that it has started has ended, it fails the requests that wait
  /// and calls `done`, in a turn of its own. It still takes sums and copies.
  void halt(const error& cause, std::function<void()> done);
  /// After a halt. From now on the actor must give it no sums or copies before `resume`.
  void report(std::function<void(proto::Holdings)> done);
  /// Between the two. A halt waits until it has caught up, or failed to.
  void catch_up(proto::CatchUp order, const deferred<>& call);
  void hand_out(int piece, const deferred<proto::Copy>& call);
  [[nodiscard]] future<void> resume(const proto::Resume& order);

private:
  /// Calls `work` with the protocol of this generation.
  decltype(auto) with_protocol(const auto& work);
  /// Calls `take` when `fetched` is ready and all earlier arrivals are taken, so that a message whose arrays
  /// are still on another card is not overtaken.
  void arrive(future<void> fetched, std::function<void(const result<void>&)> take);
  void take_fetched(message<proto::Exchange> arrived,
                    std::function<void(result<message<proto::Exchanged>>)> reply);
  bool start_next();
  void take_copy(const message<proto::Copy>& copy, std::function<void()> done);
  void enter(const proto::Resume& order);

  actor_context& self_;
  piece_holder holder_;
  step_protocol steps_{holder_};
  std::deque<std::shared_ptr<std::function<void()>>> arrivals_;  // Each is empty until it is fetched.
  std::deque<std::function<void()>> inbox_;                      // Each needs the holder to be idle.

  // Of this generation.
  proto::Service service_;
  int place_ = -1;
  std::optional<replicator> followers_;
  std::optional<relay> relay_;
  std::optional<round_protocol> rounds_;  // Unless it commits steps.
  std::optional<sum_protocol> sums_;      // If it returns them.
  std::vector<deferred<>> awaiting_copies_;
  std::optional<error> halted_by_;
  bool is_catching_up_ = false;
  std::vector<std::function<void()>> after_halt_;
};

}  // namespace troupe
