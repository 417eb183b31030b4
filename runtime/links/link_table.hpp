#pragma once

#include <troupe/messages/threads/thread_pool.hpp>
#include <troupe/runtime/links/data_plane.hpp>
#include <troupe/runtime/links/failure_detector.hpp>
#include <troupe/runtime/links/link_setup.hpp>

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

namespace troupe {

/// All connections of a node, from the first byte to the last, and who may have one.
class link_table final : public data_plane, private link_events, private setup_owner {
public:
  /// Connections that have not authenticated yet. Beyond this and one for each rank, the oldest is closed.
  static constexpr std::size_t max_strangers = 256;

  struct handlers {
    std::function<void(link&)> on_open;
    std::function<void(link&, frame&)> on_frame;
    std::function<void(link&, const link_end&)> on_close;
    std::function<void(const error&)> on_refusal;  ///< Of a connection that has not authenticated.
    /// Whether the link to a node that has fallen silent is to stay open.
    std::function<bool(std::uint64_t, const error&)> spares_silent;
  };

  using dial_outcome = std::variant<link*, setup_failure>;
  using dial_callback = std::function<void(const dial_outcome&)>;

  /// It fills in the `id` of `job`, if that is learnt from a peer.
  link_table(environment& loop, const proto::Member& self, job_settings& job, handlers events);

  /// Returns the address that it listens on.
  std::string listen(const std::string& address);

  /// Without a `limit` it waits for as long as its owner does. A guest's call gets the link that this node
  /// has to that peer already, if there is one.
  void dial(const link_setup::dial_options& options, std::optional<duration> limit, dial_callback done);

  /// How many threads move the bytes of a link that has stripes.
  void set_lane_threads(int threads) noexcept { lane_threads_.set_threads(threads); }

  /// How many stripes a link should have, if this node is to have that many links.
  [[nodiscard]] int stripes_among(int links) const;

  /// Closes the link to a member, and refuses it from now on.
  void ban(std::uint64_t node, const error& reason);

  /// Stops listening, and closes the connections that are not links yet.
  void stop_connecting(const error& reason);

  /// The same, and closes all links.
  void close(const error& reason);

  /// The link to an address that was dialled or is listened on. Else null.
  [[nodiscard]] link* link_at(const std::string& address) const;

  [[nodiscard]] bool is_known(std::uint64_t node) const {
    return link_to(node) != nullptr || banned_.contains(node);
  }

  /// Whether a link is being set up. Strangers do not count.
  [[nodiscard]] bool is_connecting() const;

  [[nodiscard]] bool is_silent(std::uint64_t node) { return detector_ && detector_->is_silent(node); }

  /// The head's, once there is a link to it.
  [[nodiscard]] duration failure_timeout() const noexcept { return failure_timeout_; }
  [[nodiscard]] const tls_context* certificates() const { return security_.certificates(); }
  [[nodiscard]] const auto& traffic() const noexcept { return context_.traffic; }
  [[nodiscard]] std::uint64_t refused_connections() const noexcept { return refused_; }

private:
  struct pending {
    std::shared_ptr<link_setup> setup;
    std::vector<dial_callback> callbacks;
  };

  [[nodiscard]] link_setup::context setup_context() { return {context_.loop, security_, job_, *this}; }
  [[nodiscard]] std::vector<dial_callback> remove(const link_setup& done);
  void probe(std::uint64_t node);
  void on_silent(std::uint64_t node, const error& cause);
  void check_fits_job(const proto::Greeting::Hello& hello) const;
  [[nodiscard]] result<void> check_may_link(const proto::Member& peer, bool is_guest_calling) const;

  void introduce(proto::Greeting::Hello& hello) override;
  [[nodiscard]] proto::Greeting::Welcome admit(const proto::Greeting::Hello& hello) override;
  void on_welcome(const link_terms& terms, const proto::Greeting::Welcome& welcome) override;
  [[nodiscard]] std::unique_ptr<stream> claim_parked(std::uint64_t ticket) override;
  bool take_probe(std::uint64_t ticket) override;
  void on_set_up(link_setup& done, link_parts parts) override;
  void on_failed(link_setup& done, const setup_failure& failure) override;

  void on_frame(link& source, frame& received) override { handlers_.on_frame(source, received); }
  void on_close(link& closed, const link_end& end) override;

  const proto::Member& self_;
  job_settings& job_;
  link_security security_;
  thread_pool lane_threads_;
  link_context context_;
  handlers handlers_;
  duration failure_timeout_;
  std::unique_ptr<listener> listener_;
  std::list<pending> pending_;  // Oldest first.
  std::map<std::uint64_t, std::shared_ptr<link>> links_;
  std::set<std::uint64_t> banned_;  // Two members have one link in their lives. A guest may come again.
  std::set<int> ranks_that_left_;
  std::uint64_t refused_ = 0;
  std::optional<failure_detector> detector_;
};

}  // namespace troupe
