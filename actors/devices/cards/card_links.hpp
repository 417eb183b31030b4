#pragma once

#include <troupe/actors/devices/cards/transfer_order.hpp>
#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/kernels/gpu/communicator.hpp>
#include <troupe/messages/arrays/buffer_pool.hpp>
#include <troupe/messages/schemas/cards.pb.h>
#include <troupe/runtime/actor.hpp>

#include <atomic>
#include <deque>
#include <set>

namespace troupe {

namespace proto {
class NodeStatus;
}

/// One on each node that has opened a mesh. The first member of a mesh leads its forming.
using card_links_actor = actor<
    // Between the leader and each other member, from whichever opens the mesh, so that the later one meets
    // the earlier. It may be repeated.
    takes<proto::MeshOpened, proto::MeshOpened>,
    // From the leader, each once and to all. Answered when the communicator is made, and when the known
    // answer has come from every other member.
    takes<proto::FormMesh>, takes<proto::CheckMesh>,
    // From the leader after those. With a failure, from any member at any time.
    takes<proto::SettleMesh>,
    // From a borrower. If it is answered, both ends will take the transfer in that turn.
    takes<proto::CardTransfer, proto::CardTurn>,
    // When the borrower's end is done. Answered when the lender's is.
    takes<proto::EndTransfer>,
    // In place of either, if that has failed: the bytes go with the message.
    takes<proto::StageTransfer, proto::Staged>>;

/// Moves arrays between this node's GPUs and those of others, through NCCL.
///
/// A *mesh* is a set of nodes, with a card on each and one communicator. It forms in the background. A node
/// *lends* arrays under a ticket, and the others then read or write parts of them.
///
/// NCCL only makes that faster. If it fails, or a member is lost, the mesh is aborted for good, and its
/// transfers go through the host, those under way included. Every function needs the loop lock.
class card_links : public std::enable_shared_from_this<card_links> {
public:
  using mesh_id = std::uint64_t;

  /// Elements of one array of a loan, as many as `own` has.
  struct part {
    int array;
    std::int64_t first;
    troupe::array own;
  };

  /// Starts them if need be.
  [[nodiscard]] static std::shared_ptr<card_links> of(node& home);
  [[nodiscard]] static std::shared_ptr<card_links> if_started(node& home);

  explicit card_links(node& home);

  /// The mesh of these nodes, of which this is one. It forms once all have opened it. It keeps its first
  /// card.
  mesh_id open(std::vector<std::uint64_t> nodes, int card);

  /// Whether that memory can go through the mesh now.
  [[nodiscard]] bool carries(mesh_id mesh, array_copier::place memory) const;
  /// One that carries it to that node.
  [[nodiscard]] std::optional<mesh_id> mesh_to(std::uint64_t node, array_copier::place memory) const;

  /// Memory with any contents, which comes back for use when it is dropped. If the card is full it is on
  /// the host, and its transfers are staged.
  [[nodiscard]] array take_room(array_copier::place where, array_spec spec);

  /// No stream may still be using the arrays. `on_served` is called after each read or write.
  void lend(std::uint64_t ticket, std::vector<array> arrays, std::function<void()> on_served = [] {});
  /// Ready when NCCL has let go of them. It aborts the mesh of any transfer that is left.
  [[nodiscard]] future<void> end_loan(std::uint64_t ticket);

  /// Reads or writes parts of another node's loan. NCCL has let go of `own` when the future is ready.
  [[nodiscard]] future<void> move(mesh_id mesh, std::uint64_t lender, std::uint64_t ticket,
                                  std::vector<part> parts, bool writes);

private:
  class service;

  /// What the thread that calls NCCL has of a mesh.
  struct endpoint {
    std::optional<gpu::communicator> link;
    std::atomic<bool> is_aborted = false;
  };

  struct mesh_state {
    enum class phase : std::uint8_t { unopened, open, forming, ready, aborted };

    phase now = phase::unopened;
    std::vector<std::uint64_t> members;  // Rising.
    int card = 0;
    std::set<std::uint64_t> opened;  // On the leader.
    std::shared_ptr<endpoint> end = std::make_shared<endpoint>();
  };

  struct loan {
    std::vector<array> arrays;
    std::function<void()> on_served;
    std::set<transfer_id> failed;
  };

  struct transfer {
    mesh_id mesh;
    std::uint64_t peer;
    bool sends;
    std::vector<array> memory;
    std::optional<std::uint64_t> ticket;  // On the lender.
    std::vector<promise<>> waiters;
  };

  // In card_meshes.cpp.
  [[nodiscard]] card_links_actor links_on(std::uint64_t node) const;
  [[nodiscard]] bool may_link(std::span<const std::uint64_t> nodes) const;
  void note_opened(mesh_id id, std::uint64_t node);
  void lead(mesh_id id);
  [[nodiscard]] future<void> form(const proto::FormMesh& order);
  [[nodiscard]] future<void> await_formed(const std::shared_ptr<endpoint>& end, time_point deadline);
  [[nodiscard]] future<void> check(mesh_id id);
  void settle(const proto::SettleMesh& notice);
  void abort(mesh_id id, const error& cause, bool tells_others);
  void describe(proto::NodeStatus& status) const;

  /// All calls of NCCL run on other threads, one at a time.
  [[nodiscard]] future<void> call_nccl(std::function<void()> work);
  void start_next();
  void start(transfer_id id);
  void finish(transfer_id id, const result<void>& outcome);
  /// Ready at once if it is over, or unknown.
  [[nodiscard]] future<void> await(transfer_id id);
  [[nodiscard]] message<proto::CardTransfer> describe(mesh_id mesh, std::uint64_t ticket,
                                                      std::span<const part> parts, bool writes);
  [[nodiscard]] future<void> through_nccl(std::uint64_t lender, message<proto::CardTransfer> asked,
                                          std::span<const part> parts);
  [[nodiscard]] future<void> through_host(std::uint64_t lender, const proto::CardTransfer& asked,
                                          std::vector<part> parts);
  [[nodiscard]] loan& loan_for(const proto::CardTransfer& asked);
  [[nodiscard]] std::vector<array> parts_for(const proto::CardTransfer& asked);
  [[nodiscard]] message<proto::CardTurn> accept(const proto::CardTransfer& asked);
  [[nodiscard]] future<void> confirm(const proto::CardTransfer& asked);
  [[nodiscard]] future<message<proto::Staged>> stage(const message<proto::StageTransfer>& asked);
  void close();

  std::shared_ptr<node> home_;
  array_copier copier_;
  std::map<mesh_id, mesh_state> meshes_;
  std::map<std::uint64_t, loan> loans_;
  std::map<transfer_id, transfer> transfers_;
  transfer_order order_;
  std::int64_t asked_ = 0;
  std::deque<std::pair<std::function<void()>, promise<>>> calls_;
  bool is_calling_ = false;
  std::map<array_copier::place, buffer_pool> rooms_;
  std::uint64_t sent_bytes_ = 0;
  std::uint64_t received_bytes_ = 0;
};

}  // namespace troupe
