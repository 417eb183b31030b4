#pragma once

#include <troupe/runtime/lanes/framing.hpp>
#include <troupe/runtime/lanes/shm_lane.hpp>
#include <troupe/runtime/links/handshake.hpp>
#include <troupe/runtime/membership/member.hpp>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace troupe {

class link;

/// How a link has ended.
struct link_end {
  enum class kind : std::uint8_t {
    lost,
    peer_left,  ///< The peer has said goodbye.
    dismissed,  ///< The peer is the head, and has dropped this node.
  };

  error reason;
  kind how = kind::lost;
};

class link_events {
public:
  virtual ~link_events() = default;

  virtual void on_frame(link& source, frame& received) = 0;

  /// The last event of a link, which may be destroyed in a later task.
  virtual void on_close(link& closed, const link_end& end) = 0;
};

/// Arrays that are used in place are not counted.
struct lane_traffic {
  std::uint64_t sent_bytes = 0;
  std::uint64_t received_bytes = 0;
  std::uint64_t sent_messages = 0;
};

/// What all links of a node share.
struct link_context {
  environment& loop;
  const segment_table& segments;
  parcel_router& parcels;
  link_events& events;
  std::map<std::string_view, lane_traffic> traffic;  ///< By the name of the lane.
  bool is_delivering = false;                        ///< A link is handing on what it has read.
};

/// What the two ends of a link have agreed on.
struct link_terms {
  link_role role;
  std::string address;  ///< If this end has dialled.
  bool guest = false;  ///< The peer is of another job. The link carries calls, and neither job is told of it.
  proto::Member peer;
  std::string local_host;
  duration failure_timeout{};  ///< Of the end that has accepted.
  bool peer_traces = false;
  std::uint64_t heartbeat_ticket = 0;
};

/// Whether a message is likely to be followed by more at once.
enum class sending : std::uint8_t { alone, in_bulk };

/// The connection to one other node, once a `link_setup` has made it. It carries frames and parcels in order.
class link final : private lane_events {
public:
  /// With `shared` memory, `connection` carries nothing, and only its end is of interest.
  link(link_context& context, link_terms terms, std::unique_ptr<stream> connection,
       std::optional<shm_channel> shared);

  /// Delivers what has arrived already. Events may follow at once.
  void start();

  [[nodiscard]] const link_terms& terms() const noexcept { return terms_; }
  [[nodiscard]] const proto::Member& peer() const noexcept { return terms_.peer; }
  [[nodiscard]] bool is_guest() const noexcept { return terms_.guest; }
  [[nodiscard]] const lane& pipe() const noexcept { return *lane_; }

  /// Does nothing once the link is closed. Throws if the message is too large. Gives the lent arrays that
  /// the peer will use in place.
  std::vector<segment_loan> send(proto::Frame header, std::string_view body = {},
                                 std::span<const array> arrays = {}, sending pace = sending::alone);

  /// Never keeps a reference to the bytes. It copies those that have to wait, so hold back while congested.
  void send_parcel(parcel_router::box_id box, std::span<const std::byte> head,
                   std::span<const std::byte> payload);
  [[nodiscard]] bool is_congested() const noexcept { return writer_.has_backlog(); }

  /// Copies the lent arrays that still wait to be written, so that their memory may go.
  void copy_backlog() { writer_.copy_lent(); }

  [[nodiscard]] bool shares_memory() const { return lane_->segments() != nullptr; }

  /// Lets the peer map a segment, and returns whether it can.
  bool share(const std::shared_ptr<segment>& memory);

  /// Null unless the peer has shared it. Valid until the next frame.
  [[nodiscard]] const mapping* peer_segment(std::uint64_t id) {
    return shares_memory() ? lane_->segments()->peer_segment(id).get() : nullptr;
  }

  /// The peer closes the link when it has read this. With a `dismissal`, it learns that it was dropped.
  void say_goodbye(const std::optional<error>& dismissal = std::nullopt);

  void close(const link_end& end);

  /// Delivers the frames that have reached the lane, and then closes. Inside another delivery they are lost
  /// with the link, like those still on the way: CAF's network layer holds a lock there, and would wait for
  /// itself.
  void drain_and_close(const error& reason);

private:
  void watch_idle_connection();
  void flush_soon();
  void on_bytes(std::span<const std::byte> bytes) override;
  void on_room() override;
  [[nodiscard]] std::span<std::byte> landing() override { return reader_.landing(context_.parcels); }
  void on_end(const error& reason) override { close({reason}); }

  link_context& context_;
  link_terms terms_;
  std::unique_ptr<stream> idle_connection_;  // Beside shared memory.
  std::unique_ptr<lane> lane_;
  lane_traffic* traffic_;
  frame_writer writer_;
  frame_reader reader_;
  int in_burst_ = 0;
  time_point last_in_bulk_;
  std::optional<event_loop::timer> flush_timer_;
  bool closed_ = false;
};

}  // namespace troupe
