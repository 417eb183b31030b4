#include <troupe/runtime/os/own_sockets.hpp>

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cerrno>
#include <map>
#include <mutex>

namespace troupe {
namespace {

struct socket_list {
  std::mutex mutex;             // Held across a fork.
  std::map<int, ino_t> inodes;  // By descriptor. That may have been closed, and have another use by now.
};

socket_list& all_sockets() {
  static auto* const list = new socket_list;  // A thread may fork while the process exits.
  return *list;
}

ino_t socket_inode(int number) {
  struct stat status{};
  return fstat(number, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

/// The numbers stay taken, since the child has copies of the objects that own them.
void drop_sockets() {
  const descriptor nothing{::open("/dev/null", O_RDWR | O_CLOEXEC)};
  for (const auto& [number, inode] : all_sockets().inodes) {
    if (socket_inode(number) == inode) {
      nothing ? dup3(nothing.get(), number, O_CLOEXEC) : close(number);
    }
  }
  all_sockets().mutex.unlock();
}

}  // namespace

descriptor own_socket(const std::function<int()>& open) {
  static const int refusal =
      pthread_atfork([] { all_sockets().mutex.lock(); }, [] { all_sockets().mutex.unlock(); }, drop_sockets);
  if (refusal != 0) {
    errno = refusal;
    return {};
  }
  const std::lock_guard lock{all_sockets().mutex};
  descriptor opened{open()};
  if (opened) {
    all_sockets().inodes[opened.get()] = socket_inode(opened.get());
  }
  return opened;
}

}  // namespace troupe
