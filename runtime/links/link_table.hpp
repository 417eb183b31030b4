#pragma once

#include <troupe/runtime/links/link.hpp>
#include <troupe/runtime/links/pulses.hpp>

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

namespace troupe {

/// All links of a node, from the first byte to the last.
class link_table final : private link_events {
public:
  /// Connections that have not authenticated yet. Beyond this and one for each rank, the oldest is closed.
  static constexpr std::size_t max_strangers = 256;

  /// All but the last concern only links that opened.
  struct handlers {
    std::function<void(link&)> on_open;
    std::function<void(link&, frame&)> on_frame;
    std::function<void(link&, const error&)> on_close;
    std::function<void(const error&)> on_refusal;  ///< Of a connection that has not authenticated.
  };

  /// Gets the link when it has opened, or with the error when it has failed to.
  using dial_callback = std::function<void(link&, const result<void>&)>;

  link_table(environment& home, channel_factory& channels, const proto::Member& self, job_settings& job,
             handlers events);

  /// Returns the address that it listens on.
  std::string listen(const std::string& address);

  /// With `pulse`, the link is closed when its peer has been silent for the job's failure timeout.
  /// Without a `limit` it waits for as long as its owner does.
  void dial(const std::string& address, bool pulse, std::optional<duration> limit, dial_callback done);

  /// The same for a node of another job. Such a *guest* link carries calls, and neither job is told of it.
  void visit(const std::string& address, dial_callback done);

  /// Closes the link to a node, and refuses it from now on.
  void ban(std::uint64_t node, const error& reason);

  /// Stops listening, and closes every link for which `keep` is false.
  void close(const error& reason, const std::function<bool(const link&)>& keep = nullptr);

  /// Those within the job, and the guest links, by node id.
  [[nodiscard]] const std::map<std::uint64_t, link*>& open_links() const noexcept { return open_; }
  [[nodiscard]] const std::map<std::uint64_t, link*>& guest_links() const noexcept { return guests_; }

  /// The open link of either kind to a node, or to an address that was dialled or is listened on. Else null.
  [[nodiscard]] link* link_to(std::uint64_t node) const;
  [[nodiscard]] link* link_to(const std::string& address) const;

  [[nodiscard]] bool is_known(std::uint64_t node) const {
    return link_to(node) != nullptr || banned_.contains(node);
  }

  [[nodiscard]] duration failure_timeout() const noexcept { return context_.failure_timeout; }
  [[nodiscard]] const tls_context* certificates() const { return context_.security.certificates(); }
  [[nodiscard]] const auto& traffic() const noexcept { return context_.traffic; }
  [[nodiscard]] std::uint64_t refused_connections() const noexcept { return refused_; }
  [[nodiscard]] segment_table& segments() noexcept { return segments_; }
  [[nodiscard]] parcel_office& parcels() noexcept { return parcels_; }

private:
  struct entry {
    std::shared_ptr<link> connection;
    dial_callback on_dialled;
    std::string address;  // If it was dialled.
  };

  [[nodiscard]] link* awaiting(link_role role, std::uint64_t ticket) const;
  std::list<entry>::iterator find(const link& wanted);

  void admit(const proto::Member& peer) override;
  void dial_lane(link& dialled, std::uint64_t ticket) override;
  void on_lane_stream(link_role role, std::uint64_t ticket, std::unique_ptr<stream> connection) override;
  std::unique_ptr<stream> claim_pulse(std::uint64_t ticket) override;
  void on_open(link& opened) override;
  void on_frame(link& source, frame& received) override { handlers_.on_frame(source, received); }
  void on_close(link& closed, const error& reason) override;

  segment_table segments_;
  parcel_office parcels_;
  link_context context_;
  handlers handlers_;
  std::unique_ptr<listener> listener_;
  std::list<entry> links_;  // Oldest first.
  std::map<std::uint64_t, link*> open_;
  std::map<std::uint64_t, link*> guests_;
  std::set<std::uint64_t> banned_;  // A node has one link to another in its life.
  std::uint64_t refused_ = 0;
  std::optional<pulses> pulses_;
};

}  // namespace troupe
