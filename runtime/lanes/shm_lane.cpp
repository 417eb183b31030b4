// Each direction is a ring of bytes with one writer and one reader. While both sides are awake no system call
// is made. A side that goes to sleep says so in the ring, and the other then rings its bell: a packet on the
// Unix socket, which also carries the descriptors of lent segments.

#include <troupe/messages/arrays/copy_bytes.hpp>
#include <troupe/runtime/lanes/shm_lane.hpp>
#include <troupe/runtime/os/local_socket.hpp>
#include <troupe/runtime/os/poller.hpp>

#include <algorithm>
#include <atomic>
#include <cstring>

namespace troupe {
namespace {

/// With source and target, it fits a second-level cache.
constexpr std::size_t ring_size = std::size_t{256} << 10;

/// Progress is published this often, so both sides copy at once.
constexpr std::size_t stride = ring_size / 4;

constexpr std::size_t line = 64;
constexpr std::size_t small_message = 4200;

/// Starts as zeros. The counters are totals since the start, each on a cache line pair of its own.
struct ring {
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> consumed;
  alignas(128) std::atomic<bool> reader_asleep;  // Until there are bytes.
  std::atomic<bool> writer_asleep;               // Until there is room.
  alignas(128) std::array<std::byte, ring_size> bytes;
};

class shm_lane final : public lane, private segment_exchange, private polled_source {
public:
  shm_lane(const shm_context& context, descriptor socket, const descriptor& file, int side)
      : context_{context},
        socket_{std::move(socket)},
        memory_{file},
        out_{ring_at(side)},
        in_{ring_at(1 - side)},
        subscription_{context.home.descriptors()->watch(socket_.get(), [this] { receive_files(); }, false)} {
    context_.home.loop().add_source(*this);
  }

  ~shm_lane() override { context_.home.loop().remove_source(*this); }

  [[nodiscard]] std::string_view name() const override { return "shm"; }
  [[nodiscard]] segment_exchange* segments() override { return this; }

  std::size_t write(std::span<const std::byte> bytes) override {
    std::size_t taken = 0;
    while (taken < bytes.size() && has_room()) {
      const std::size_t at = written_ % ring_size;
      const std::size_t count =
          std::min({bytes.size() - taken, room_until_ - written_, ring_size - at, stride});
      copy_bytes(&out_.bytes[at], &bytes[taken], count);
      taken += count;
      written_ += count;
      if (written_ - published_ >= stride) {
        flush();
      }
    }
    blocked_ = taken < bytes.size();
    return taken;
  }

  void flush() override {
    if (published_ != written_) {
      const std::size_t last_size = written_ - std::exchange(published_, written_);
      out_.written = written_;
      wake(out_.reader_asleep);
      // The next message is likely to be like this one, and the reader was the last to have its lines.
      for (std::size_t ahead = line; last_size <= small_message && ahead < last_size + (2 * line);
           ahead += line) {
        prefetch_for_writing(&out_.bytes[(written_ + ahead) % ring_size]);
      }
    }
  }

  void drain() override { consume(); }

private:
  ring& ring_at(int index) {
    if (memory_.bytes().size() != 2 * sizeof(ring)) {
      refuse("the shared memory of a lane has the wrong size");
    }
    return reinterpret_cast<ring*>(memory_.bytes().data())[index];
  }

  bool has_room() {
    if (written_ == room_until_) {
      room_until_ = out_.consumed + ring_size;
    }
    return written_ < room_until_;
  }

  // A counter is stored and then this flag is read, while the sleeper sets the flag and then reads the
  // counter. All four are sequentially consistent, so at least one side sees the other.
  void wake(std::atomic<bool>& asleep) {
    if (asleep && asleep.exchange(false)) {
      send_local(socket_, "!");  // If the socket is full, the peer has been woken already.
    }
  }

  bool send_file(std::uint64_t id, const descriptor& file) override {
    return send_local(socket_, {reinterpret_cast<const char*>(&id), sizeof id}, file);
  }

  /// The other packets are the bell.
  void receive_files() override {
    while (auto packet = receive_local(socket_)) {
      if (std::uint64_t id = 0; packet->bytes.size() == sizeof id) {
        std::memcpy(&id, packet->bytes.data(), sizeof id);
        accept_file(id, std::move(packet->file));
      }
    }
  }

  bool consume() {
    const std::uint64_t available = in_.written;
    const bool any = consumed_ < available;
    while (consumed_ < available) {
      const std::size_t at = consumed_ % ring_size;
      const std::size_t count = std::min({available - consumed_, ring_size - at, stride});
      __builtin_prefetch(&in_.bytes[at + count - 1]);  // So that a message of two lines costs one miss.
      consumed_ += count;
      context_.events.on_bytes(std::span{in_.bytes}.subspan(at, count));
      in_.consumed = consumed_;
      wake(in_.writer_asleep);
    }
    return any;
  }

  bool poll() override {
    const bool unblocked = blocked_ && has_room();
    if (unblocked) {
      context_.events.on_room();
    }
    return consume() || unblocked;
  }

  bool prepare_to_sleep() override {
    in_.reader_asleep = true;
    if (blocked_) {
      out_.writer_asleep = true;
    }
    return in_.written == consumed_ && !(blocked_ && has_room());
  }

  void woke_up() override {
    in_.reader_asleep.store(false, std::memory_order_relaxed);
    out_.writer_asleep.store(false, std::memory_order_relaxed);
  }

  shm_context context_;
  descriptor socket_;
  mapping memory_;
  ring& out_;
  ring& in_;
  std::uint64_t written_ = 0;
  std::uint64_t published_ = 0;
  std::uint64_t room_until_ = ring_size;
  std::uint64_t consumed_ = 0;
  bool blocked_ = false;
  poller::subscription subscription_;
};

}  // namespace

shm_offer::shm_offer(environment& home, proto::Greeting::Hello& hello) : nonce_(16, '\0') {
  home.random_bytes(std::as_writable_bytes(std::span{nonce_}));
  hello.set_nonce(nonce_);
  hello.set_socket(fmt::format("troupe-{:016x}{:016x}", home.random_number(), home.random_number()));
  listening_ = listen_local(hello.socket());
}

shm_channel shm_offer::complete() {
  while (descriptor socket = accept_local(listening_)) {
    if (auto packet = receive_local(socket); packet && packet->bytes == nonce_) {
      return {std::move(socket), std::move(packet->file), 0};
    }
  }
  fail(errc::system, "the peer's shared memory did not arrive");
}

std::optional<shm_channel> take_shm_offer(const proto::Greeting::Hello& hello) {
  descriptor socket = hello.socket().empty() ? descriptor{} : connect_local(hello.socket());
  if (!socket) {
    return std::nullopt;
  }
  descriptor file = make_memory_file(2 * sizeof(ring));
  if (!send_local(socket, hello.nonce(), file)) {
    return std::nullopt;
  }
  return shm_channel{std::move(socket), std::move(file), 1};
}

std::unique_ptr<lane> make_shm_lane(shm_channel channel, const shm_context& context) {
  return std::make_unique<shm_lane>(context, std::move(channel.socket), channel.file, channel.side);
}

}  // namespace troupe
