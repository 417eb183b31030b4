#pragma once

#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/messaging/endpoint.hpp>

#include <caf/actor_addr.hpp>

#include <memory>

namespace troupe {

/// CAF's network layer on a node's links. Each BASP message is the body of one frame, and goes straight from
/// a proxy to its link, and from the link to the receiver's mailbox. No route passes through a third node,
/// where a message would lose its arrays.
class network {
public:
  explicit network(router& owner);
  ~network();

  void connect(link& opened);

  /// Ends the proxies of that node's actors, and fails the requests of plain CAF actors to them.
  void disconnect(const link& closed, const error& reason);

  void receive(link& source, frame& received);

  /// The handle of an actor on another node. If there is no link to that node, it has ended.
  [[nodiscard]] detail::any_actor proxy_for(actor_address address);

  /// Null if there is no link to it.
  [[nodiscard]] const link* link_to(std::uint64_t node) const;

  /// Whether `actor` is one of this node that has ended, of which `node` hears as a monitor.
  [[nodiscard]] bool will_report_end(const caf::actor_addr& actor, std::uint64_t node) const;

private:
  class basp_host;
  class remote_actor;

  std::shared_ptr<basp_host> basp_;
};

}  // namespace troupe
