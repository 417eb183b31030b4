#include <troupe/messages/schemas/failure.hpp>
#include <troupe/runtime/lanes/tcp_lane.hpp>
#include <troupe/runtime/links/link.hpp>

namespace troupe {
namespace {

// A *burst* is this many messages, each soon after the last, from actors that have more to handle. Those that
// follow in it wait for `burst_gap`, to share a system call.
constexpr int burst_length = 4;
constexpr duration burst_gap = std::chrono::microseconds{25};

}  // namespace

link::link(link_context& context, link_terms terms, std::unique_ptr<stream> connection,
           std::optional<shm_channel> shared)
    : context_{context}, terms_{std::move(terms)} {
  if (shared) {
    lane_ = make_shm_lane(std::move(*shared), {context.loop, *this});
    idle_connection_ = std::move(connection);
    idle_connection_->on_ready([this] { watch_idle_connection(); });
  } else {
    lane_ = std::make_unique<tcp_lane>(std::move(connection), static_cast<lane_events&>(*this));
  }
  traffic_ = &context_.traffic[lane_->name()];
}

void link::start() {
  lane_->drain();
  watch_idle_connection();
}

void link::watch_idle_connection() {
  std::array<std::byte, 1> byte{};
  const result<std::size_t> count = idle_connection_ ? idle_connection_->read(byte) : result<std::size_t>{0};
  if (!count) {
    drain_and_close(count.failure());
  }
}

void link::drain_and_close(const error& reason) {
  if (!context_.is_delivering) {
    lane_->drain();
  }
  close({reason});
}

void link::on_bytes(std::span<const std::byte> bytes) {
  if (closed_) {
    return;
  }
  traffic_->received_bytes += bytes.size();
  context_.is_delivering = true;
  try {
    reader_.feed(*lane_, bytes, context_.parcels, [this](frame& received) {
      const proto::Frame& header = received.header;
      if (header.kind() == proto::Frame::GOODBYE && header.has_failure()) {
        close({from_proto(header.failure()), link_end::kind::dismissed});
      } else if (header.kind() == proto::Frame::GOODBYE) {
        close({{errc::lost_peer, "it has left the job"}, link_end::kind::peer_left});
      } else if (!closed_ && header.kind() == proto::Frame::MESSAGE) {
        context_.events.on_frame(*this, received);
      }
    });
  } catch (const std::exception&) {
    close({error::from()});
  }
  context_.is_delivering = false;
}

void link::on_room() {
  const bool was_congested = is_congested();
  writer_.pump(*lane_);
  lane_->flush();
  if (was_congested && !is_congested()) {
    context_.parcels.for_each_box([](parcel_box& box) { box.on_room(); });
  }
}

std::vector<segment_loan> link::send(proto::Frame header, std::string_view body,
                                     std::span<const array> arrays, sending pace) {
  std::vector<segment_loan> loans;
  if (!closed_) {
    const bool was_congested = is_congested();
    const bool may_wait = pace == sending::in_bulk && arrays.empty();
    traffic_->sent_bytes += writer_.add(*lane_, context_.segments, std::move(header), body, arrays, loans);
    ++traffic_->sent_messages;
    if (!was_congested) {  // Else the lane calls when it has room.
      writer_.pump(*lane_);
      may_wait && !is_congested() ? flush_soon() : lane_->flush();
    }
  }
  return loans;
}

void link::flush_soon() {
  const time_point now = context_.loop.now();
  in_burst_ = now - std::exchange(last_in_bulk_, now) > burst_gap ? 0 : std::min(in_burst_ + 1, burst_length);
  if (in_burst_ < burst_length) {
    lane_->flush();
  } else if (!flush_timer_) {
    flush_timer_ = context_.loop.after(burst_gap, [this] {
      flush_timer_.reset();
      lane_->flush();
    });
  }
}

void link::send_parcel(parcel_router::box_id box, std::span<const std::byte> head,
                       std::span<const std::byte> payload) {
  if (!closed_) {
    traffic_->sent_bytes += writer_.write_parcel(*lane_, box, head, payload);
    ++traffic_->sent_messages;
  }
}

void link::say_goodbye(const std::optional<error>& dismissal) {
  proto::Frame goodbye;
  goodbye.set_kind(proto::Frame::GOODBYE);
  if (dismissal) {
    *goodbye.mutable_failure() = to_proto(*dismissal);
  }
  send(std::move(goodbye));
}

bool link::share(const std::shared_ptr<segment>& memory) {
  std::vector<std::uint64_t> freed;
  const bool shared = shares_memory() && lane_->segments()->share(memory, freed);
  if (!freed.empty()) {
    proto::Frame notice;
    notice.set_kind(proto::Frame::NOTICE);
    notice.mutable_freed_segments()->Add(freed.begin(), freed.end());
    send(std::move(notice));
  }
  return shared;
}

void link::close(const link_end& end) {
  if (!std::exchange(closed_, true)) {
    if (flush_timer_) {
      context_.loop.loop().cancel(*flush_timer_);
    }
    idle_connection_.reset();
    lane_->close();
    context_.events.on_close(*this, end);
  }
}

}  // namespace troupe
