#pragma once

#include <troupe/runtime/os/segment.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace troupe {

/// The segments that the two ends of a lane have shown each other. A subclass carries their files, each ahead
/// of the bytes that refer to it.
class segment_exchange {
public:
  virtual ~segment_exchange() = default;

  /// Lets the peer map a segment, and returns whether it can. Adds to `freed` those that it should forget.
  bool share(const std::shared_ptr<segment>& memory, std::vector<std::uint64_t>& freed);

  /// Null unless the peer has shared it.
  [[nodiscard]] std::shared_ptr<const mapping> peer_segment(std::uint64_t id);

  /// The peer has freed one of its segments. Arrays that lie in it keep it mapped.
  void forget(std::uint64_t id);

protected:
  virtual bool send_file(std::uint64_t id, const descriptor& file) = 0;

  /// Calls `accept_file` for each that has arrived.
  virtual void receive_files() = 0;
  void accept_file(std::uint64_t id, descriptor file) { borrowed_[id].file = std::move(file); }

private:
  struct borrowed_segment {
    descriptor file;  // Until it is mapped.
    std::shared_ptr<const mapping> mapped;
  };

  std::map<std::uint64_t, std::weak_ptr<const segment>> announced_;
  std::map<std::uint64_t, borrowed_segment> borrowed_;
};

}  // namespace troupe
