#include <troupe/runtime/lanes/segment_exchange.hpp>

#include <cerrno>

namespace troupe {

bool segment_exchange::share(const std::shared_ptr<segment>& memory, std::vector<std::uint64_t>& freed) {
  if (announced_.contains(memory->id())) {
    return true;
  }
  std::erase_if(announced_, [&](const auto& entry) {
    const auto alive = entry.second.lock();
    const bool expired = !alive || alive->id() != entry.first;
    if (expired) {
      freed.push_back(entry.first);
    }
    return expired;
  });
  const bool sent = send_file(memory->id(), memory->file());
  if (sent) {
    announced_.emplace(memory->id(), memory);
  }
  return sent;
}

std::shared_ptr<const mapping> segment_exchange::peer_segment(std::uint64_t id) {
  if (!borrowed_.contains(id)) {
    receive_files();
  }
  const auto found = borrowed_.find(id);
  if (found == borrowed_.end()) {
    return nullptr;
  }
  auto& [file, mapped] = found->second;
  if (!mapped) {
    if (!file) {  // The kernel has dropped the descriptor.
      throw system_failure("taking a peer's shared memory", EMFILE);
    }
    mapped = std::make_shared<const mapping>(std::exchange(file, {}));
  }
  return mapped;
}

void segment_exchange::forget(std::uint64_t id) {
  receive_files();  // Its file may not have been needed yet.
  borrowed_.erase(id);
}

}  // namespace troupe
