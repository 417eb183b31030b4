#pragma once

// The lane between two processes of one host.
//
// Whether they share a host is found by trying. The side that dialled the link offers a Unix socket with a
// random name; the other connects if it can, and passes the lane's memory and the offer's nonce.

#include <troupe/runtime/environment.hpp>
#include <troupe/runtime/lanes/lane.hpp>
#include <troupe/runtime/os/shared_memory.hpp>

#include <memory>
#include <string>

namespace troupe {

struct shm_context {
  environment& home;  ///< Must have descriptors.
  lane_events& events;
};

/// The dialling side's half of the set-up.
class shm_offer {
public:
  /// Listens, and writes the offer into `hello`.
  shm_offer(environment& home, proto::LinkPacket::Hello& hello);

  /// Call when the peer has said that it took the offer.
  [[nodiscard]] std::unique_ptr<lane> complete(const shm_context& context);

private:
  descriptor listening_;
  std::string nonce_;
};

/// The other half. Null if there is no offer, or the peer is on another host.
[[nodiscard]] std::unique_ptr<lane> take_shm_offer(const proto::LinkPacket::Hello& hello,
                                                   const shm_context& context);

}  // namespace troupe
