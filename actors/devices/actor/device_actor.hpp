#pragma once

#include <troupe/actors/devices/device.hpp>
#include <troupe/kernels/programs/workspace.hpp>
#include <troupe/messages/schemas/device.pb.h>
#include <troupe/runtime/actor.hpp>

#include <memory>

namespace troupe {

/// One for each CPU or GPU. It owns the device's memory, and does its messages' work in order. It fails if a
/// GPU's context breaks.
using device_actor = actor<
    // Makes the workspace if it is new. A failure leaves what the earlier parts did, and the device usable.
    // When it is answered the work has finished, and lent arrays are no longer touched.
    takes<proto::DeviceWork, proto::DeviceDone>,
    // Frees a workspace. May be repeated. The workspaces of a node that is gone are freed unasked.
    takes<proto::WorkspaceId>>;

[[nodiscard]] device_actor spawn_device(node& home, device_context context);

/// One workspace on a device of any node, which is freed with this object.
class device_session {
public:
  device_session(node& home, device_actor target);
  ~device_session();

  device_session(const device_session&) = delete;
  device_session& operator=(const device_session&) = delete;

  /// The public face of a new session, and the session behind such a face.
  [[nodiscard]] static device open(node& home, device_actor target, device_info info) {
    return {std::move(info), std::make_shared<const device_session>(home, std::move(target))};
  }
  [[nodiscard]] static const device_session& of(const device& opened) { return *opened.session_; }

  [[nodiscard]] node& home() const;

  /// Whether the device is on the caller's node, so that arrays can be lent to it.
  [[nodiscard]] bool is_local() const noexcept { return local_; }

  [[nodiscard]] future<message<proto::DeviceDone>> submit(message<proto::DeviceWork> work,
                                                          time_limit limit = time_limit::usual) const;

  /// These two need the loop lock. The second throws the first failure since its last call that is not seen.
  void note_failure(error failure, std::shared_ptr<const bool> is_seen) const;
  void check_earlier_calls() const;

private:
  std::shared_ptr<node> home_;
  device_actor target_;
  proto::WorkspaceId workspace_;
  bool local_;
  mutable std::vector<std::pair<error, std::shared_ptr<const bool>>> failures_;
};

}  // namespace troupe
