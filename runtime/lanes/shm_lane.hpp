#pragma once

// The lane between two processes of one host.
//
// Whether they share a host is found by trying. The side that dialled the link offers a Unix socket with a
// random name; the other connects if it can, and passes the lane's memory and the offer's nonce.

#include <troupe/runtime/lanes/lane.hpp>
#include <troupe/runtime/loop/environment.hpp>
#include <troupe/runtime/os/shared_memory.hpp>

#include <memory>
#include <string>

namespace troupe {

struct shm_context {
  environment& home;  ///< Must have descriptors.
  lane_events& events;
};

/// The memory of a lane, and the socket over which it has come.
struct shm_channel {
  descriptor socket;
  descriptor file;
  int side;  ///< 0 for the dialler, and 1 for the acceptor.
};

/// The dialling side's half of the set-up.
class shm_offer {
public:
  /// Listens, and writes the offer into `hello`.
  shm_offer(environment& home, proto::Greeting::Hello& hello);

  /// Call when the peer has said that it took the offer.
  [[nodiscard]] shm_channel complete();

private:
  descriptor listening_;
  std::string nonce_;
};

/// The other half. Nothing if there is no offer, or the peer is on another host.
[[nodiscard]] std::optional<shm_channel> take_shm_offer(const proto::Greeting::Hello& hello);

[[nodiscard]] std::unique_ptr<lane> make_shm_lane(shm_channel channel, const shm_context& context);

}  // namespace troupe
