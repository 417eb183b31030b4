#pragma once

#include <troupe/runtime/stream.hpp>

#include <caf/io/scribe.hpp>

#include <functional>
#include <memory>
#include <vector>

namespace troupe {

/// Presents one of our streams to CAF's BASP broker as a connection.
class stream_scribe final : public caf::io::scribe {
public:
  /// `on_end` is called once, when the stream ends for any reason but `abort`.
  stream_scribe(std::int64_t id, std::unique_ptr<stream> connection, caf::execution_unit& executor,
                std::function<void(const error&)> on_end);

  /// Closes the stream, and tells the broker in a later task.
  void abort();

  void configure_read(caf::io::receive_policy::config config) override;
  void ack_writes(bool /*enable*/) override {}
  std::vector<char>& wr_buf() override { return unsent_; }
  std::vector<char>& rd_buf() override { return message_; }
  void flush() override;
  void graceful_shutdown() override;
  void add_to_loop() override;
  void remove_from_loop() override {}
  [[nodiscard]] std::string addr() const override { return {}; }
  [[nodiscard]] std::uint16_t port() const override { return 0; }

private:
  void receive();
  void end(const error& reason);
  void later(void (stream_scribe::*action)());
  void tell_broker();

  std::unique_ptr<stream> connection_;
  caf::execution_unit& executor_;
  std::function<void(const error&)> on_end_;

  std::vector<char> unsent_;   // The broker appends here.
  std::vector<char> sending_;  // An earlier `unsent_`, of which `sent_` bytes are out.
  std::size_t sent_ = 0;

  std::vector<char>
      message_;  // The broker reads exactly `wanted_` bytes at a time, of which `filled_` are in.
  std::size_t wanted_ = 0;
  std::size_t filled_ = 0;
  std::vector<std::byte> staged_;  // Small reads go through here, to save system calls.
  std::span<const std::byte> unread_;
};

}  // namespace troupe
