#include <troupe/runtime/caf/logger_guard.hpp>
#include <troupe/runtime/caf/stream_scribe.hpp>

#include <caf/io/network/multiplexer.hpp>

#include <algorithm>
#include <utility>

namespace troupe {
namespace {

constexpr std::size_t staging_size = 2048;

/// Far above a chunk of the caf lane. BASP itself would allocate whatever a header claims.
constexpr std::size_t max_message_size = std::size_t{16} << 20;

}  // namespace

stream_scribe::stream_scribe(std::int64_t id, std::unique_ptr<stream> connection,
                             caf::execution_unit& executor, std::function<void(const error&)> on_end)
    : scribe{caf::io::connection_handle::from_int(id)},
      connection_{std::move(connection)},
      executor_{executor},
      on_end_{std::move(on_end)},
      staged_(staging_size) {
  connection_->on_ready([this] {
    const caf::intrusive_ptr<stream_scribe> keep{this};
    flush();
    receive();
  });
}

void stream_scribe::later(void (stream_scribe::*action)()) {
  static_cast<caf::io::network::multiplexer&>(executor_).post(
      [self = caf::intrusive_ptr<stream_scribe>{this}, action] { (self.get()->*action)(); });
}

void stream_scribe::add_to_loop() {
  later(&stream_scribe::receive);
}

void stream_scribe::configure_read(caf::io::receive_policy::config config) {
  if (std::exchange(wanted_, config.second) == 0) {  // The broker has just adopted this scribe.
    later(connection_ ? &stream_scribe::receive : &stream_scribe::tell_broker);
  }
}

void stream_scribe::flush() {
  while (connection_ && (sent_ < sending_.size() || !unsent_.empty())) {
    if (sent_ == sending_.size()) {
      sending_.clear();
      sending_.swap(unsent_);
      sent_ = 0;
    }
    result<std::size_t> count = connection_->write(std::as_bytes(std::span{sending_}.subspan(sent_)));
    if (!count || count.value() == 0) {
      return;  // If the stream has ended, reading finds that out, after the bytes that arrived before.
    }
    sent_ += count.value();
  }
}

void stream_scribe::receive() {
  while (connection_ && !detached() && wanted_ > 0) {
    if (wanted_ > max_message_size) {
      end({errc::lost_peer, "a CAF message is too large"});
      return;
    }
    message_.resize(wanted_);
    const auto missing = std::as_writable_bytes(std::span{message_}.subspan(filled_));
    if (!unread_.empty()) {
      const std::size_t count = std::min(unread_.size(), missing.size());
      std::copy_n(unread_.begin(), count, missing.begin());
      unread_ = unread_.subspan(count);
      filled_ += count;
    } else {
      const bool direct = missing.size() >= staged_.size();
      result<std::size_t> count = connection_->read(direct ? missing : staged_);
      if (!count) {
        end(count.failure());
      }
      if (!count || count.value() == 0) {
        return;
      }
      if (direct) {
        filled_ += count.value();
      } else {
        unread_ = std::span{staged_}.first(count.value());
      }
    }
    if (filled_ == wanted_) {
      const logger_guard spawns;
      consume(&executor_, message_.data(), std::exchange(filled_, 0));
    }
  }
}

void stream_scribe::end(const error& reason) {
  if (on_end_) {
    std::exchange(on_end_, nullptr)(reason);
  }
  abort();
}

void stream_scribe::abort() {
  on_end_ = nullptr;
  if (connection_) {
    connection_.reset();
    later(&stream_scribe::tell_broker);
  }
}

void stream_scribe::tell_broker() {
  io_failure(&executor_, caf::io::network::operation::read);
}

void stream_scribe::graceful_shutdown() {
  const caf::intrusive_ptr<stream_scribe> keep{this};
  end({errc::lost_peer, "CAF's network layer closed the connection"});
  detach(&executor_, false);
}

}  // namespace troupe
