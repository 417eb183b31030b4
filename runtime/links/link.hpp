#pragma once

#include <troupe/runtime/caf/channel.hpp>
#include <troupe/runtime/lanes/caf_lane.hpp>
#include <troupe/runtime/lanes/framing.hpp>
#include <troupe/runtime/lanes/shm_lane.hpp>
#include <troupe/runtime/links/handshake.hpp>
#include <troupe/runtime/membership/member.hpp>
#include <troupe/runtime/settings/job_settings.hpp>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace troupe {

class link;

/// What links tell their node.
class link_events {
public:
  virtual ~link_events() = default;

  /// Throws to turn the peer away.
  virtual void admit(const proto::Member& peer) = 0;

  /// The link that was dialled needs a second connection to the same address, with this ticket.
  virtual void dial_lane(link& dialled, std::uint64_t ticket) = 0;

  /// A connection with a ticket has authenticated. It is for the link of that role that awaits the ticket.
  virtual void on_lane_stream(link_role role, std::uint64_t ticket, std::unique_ptr<stream> connection) = 0;

  /// The authenticated connection that was made for heartbeats under that ticket. Throws if there is none.
  virtual std::unique_ptr<stream> claim_pulse(std::uint64_t ticket) = 0;
  /// Frames can flow.
  virtual void on_open(link& opened) = 0;

  virtual void on_frame(link& source, frame& received) = 0;

  /// The last event of every link, open or not. The link may be destroyed in a later task.
  virtual void on_close(link& closed, const error& reason) = 0;
};

/// Arrays that are used in place are not counted.
struct lane_traffic {
  std::uint64_t sent_bytes = 0;
  std::uint64_t received_bytes = 0;
  std::uint64_t sent_messages = 0;
};

/// What all links of a node share.
struct link_context {
  environment& home;
  channel_factory& channels;
  const segment_table& segments;
  parcel_office& parcels;
  link_events& events;
  const proto::Member& self;
  job_settings& job;  ///< Links fill in its `id`.
  link_security security;
  duration failure_timeout;                          ///< The head's, once there is a link to it.
  std::map<std::string_view, lane_traffic> traffic;  ///< By the name of the lane.
  std::set<int> ranks_that_left;
};

/// The connection to one other node. It authenticates, hands the stream to CAF, agrees on a lane, and then
/// carries frames and parcels in order. The tcp lane is a second connection, which then replaces the first.
/// Heartbeats have another. The ticket of a lane is odd, and that of a pulse even.
class link final : private channel_events, private lane_events {
public:
  /// The time that a new connection has for all of that.
  static constexpr duration opening_limit = std::chrono::seconds{30};

  /// With a `ticket` it only authenticates, hands its stream to the link that awaits it, and closes.
  link(link_context& context, std::unique_ptr<stream> connection, link_role role, std::uint64_t ticket = 0);
  ~link() override;

  /// Call it before `start`, on a link that is dialled to a node of another job.
  void make_guest() noexcept { guest_ = true; }
  [[nodiscard]] bool is_guest() const noexcept { return guest_; }

  /// Call it before `start`, on a link that is dialled and is to have heartbeats.
  void ask_for_pulse() noexcept { wants_pulse_ = true; }
  /// On an open link, its stream for heartbeats or null. On a connection that was made to be one, its own.
  [[nodiscard]] std::unique_ptr<stream> take_pulse() noexcept { return std::move(pulse_); }
  [[nodiscard]] bool is_pulse(std::uint64_t ticket) const { return pulse_ && handshake_.ticket() == ticket; }
  /// What the side that accepted it said.
  [[nodiscard]] duration failure_timeout() const noexcept { return failure_timeout_; }
  [[nodiscard]] bool peer_traces() const noexcept { return peer_traces_; }

  /// Starts the handshake. Events may follow at once. The link closes unless it has opened within `limit`.
  void start(std::optional<duration> limit = std::nullopt);

  [[nodiscard]] link_role role() const noexcept { return role_; }
  [[nodiscard]] bool is_open() const noexcept { return opened_ && !closed_; }
  [[nodiscard]] bool was_opened() const noexcept { return opened_; }
  [[nodiscard]] bool is_authenticating() const noexcept { return connection_ != nullptr; }
  [[nodiscard]] bool was_authenticated() const noexcept { return handshake_.succeeded(); }
  [[nodiscard]] bool was_greeted() const noexcept { return handshake_.greeted(); }

  /// 0 unless it waits for the stream of its tcp lane or its pulse.
  [[nodiscard]] std::uint64_t awaited_ticket() const noexcept { return ticket_; }
  void take_lane_stream(std::unique_ptr<stream> connection);

  /// Whether the peer said goodbye.
  [[nodiscard]] bool peer_left() const noexcept { return peer_left_; }

  /// For the head: tells the peer why it is dropped, which then closes its end with that reason.
  void dismiss(const error& reason);
  [[nodiscard]] bool was_dismissed() const noexcept { return dismissed_; }

  /// The following need a link that was opened.
  [[nodiscard]] const proto::Member& peer() const noexcept { return peer_; }
  [[nodiscard]] const lane& pipe() const noexcept { return *lane_; }
  [[nodiscard]] const std::string& local_host() const noexcept { return local_host_; }

  /// Does nothing once the link is closed. Throws if the message is too large. Gives the lent arrays that
  /// the peer will use in place.
  std::vector<segment_loan> send(proto::Frame header, const google::protobuf::MessageLite* body = nullptr,
                                 std::span<const array> arrays = {});

  /// Never keeps a reference to the bytes. It copies those that have to wait, so hold back while congested.
  void send_parcel(parcel_office::box_id box, std::span<const std::byte> head,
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

  void close(const error& reason);

  /// Delivers the frames that have reached the lane, and then closes.
  void drain_and_close(const error& reason);

private:
  void authenticate();
  void say_hello(std::uint64_t pulse_ticket);
  void welcome(const proto::LinkPacket::Hello& hello);
  [[nodiscard]] result<void> check_fits_job(const proto::LinkPacket::Hello& hello) const;
  void turn_away(const error& reason);
  void on_welcome(const proto::LinkPacket::Welcome& answer);
  void open(std::unique_ptr<lane> chosen);
  [[nodiscard]] bool may_share_memory() const;
  [[nodiscard]] shm_context shared_context() { return {context_.home, *this}; }

  /// Calls `work`, and closes the link if it throws.
  template <class Work>
  void guarded(const Work& work);

  void on_connected() override;
  void on_packet(const proto::LinkPacket& packet, std::span<const std::byte> bytes) override;
  void on_disconnected(const error& reason) override;
  void on_bytes(std::span<const std::byte> bytes) override;
  void on_room() override;
  [[nodiscard]] std::span<std::byte> landing() override { return reader_.landing(context_.parcels); }
  void on_end(const error& reason) override { close(reason); }

  link_context& context_;
  link_role role_;
  std::unique_ptr<stream> connection_;  // Until CAF takes it.
  handshake handshake_;
  std::optional<event_loop::timer> opening_timer_;
  std::unique_ptr<channel> channel_;
  std::optional<shm_offer> offer_;
  std::uint64_t ticket_ = 0;
  std::unique_ptr<lane> lane_;
  lane_traffic* traffic_ = nullptr;
  frame_writer writer_;
  frame_reader reader_;
  proto::Member peer_;
  std::string local_host_;
  std::unique_ptr<stream> pulse_;
  duration failure_timeout_ = context_.failure_timeout;
  bool wants_pulse_ = false;
  bool guest_ = false;
  bool opened_ = false;
  bool closed_ = false;
  bool peer_left_ = false;
  bool peer_traces_ = false;
  bool dismissed_ = false;
};

}  // namespace troupe
