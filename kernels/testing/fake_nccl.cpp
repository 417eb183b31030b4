#include <troupe/kernels/testing/fake_nccl.hpp>
#include <troupe/messages/text/fail.hpp>

#include <algorithm>
#include <list>

namespace troupe::gpu {
namespace {

struct member;

struct operation {
  std::span<std::byte> memory;
  bool sends;
  int peer;
};

struct group {
  member* owner = nullptr;
  stream_id stream{};
  std::list<operation> unmatched;
  std::int64_t received = 0;
};

struct member {
  fake_driver* card;
  std::string id;
  int rank;
  int ranks;
  bool flips_a_bit;
  int polls_to_settle = 2;
  std::optional<group> unlaunched;
};

/// All communicators of the process.
struct fabric {
  std::mutex mutex;
  std::int64_t ids = 0;
  std::map<std::string, int> joined;  // Aborted ranks count too.
  std::list<member> members;
  std::map<fake_driver*, std::list<group>> running;

  static fabric& all() {
    static fabric one;
    return one;
  }

  /// Matches one send of the card's first group, or ends that group.
  bool advance(fake_driver& card, std::list<group>& queue) {
    group& own = queue.front();
    if (own.unmatched.empty()) {
      card.let_go(own.stream, own.received);
      queue.pop_front();
      return true;
    }
    for (auto send = own.unmatched.begin(); send != own.unmatched.end(); ++send) {
      const auto peer = std::ranges::find_if(
          members, [&](const member& one) { return one.id == own.owner->id && one.rank == send->peer; });
      if (!send->sends || peer == members.end() || running[peer->card].empty() ||
          running[peer->card].front().owner != &*peer) {
        continue;
      }
      group& other = running[peer->card].front();
      const auto receive = std::ranges::find_if(
          other.unmatched, [&](const operation& one) { return !one.sends && one.peer == own.owner->rank; });
      if (receive != other.unmatched.end() && copy(*own.owner, send->memory, *peer, receive->memory)) {
        other.received += std::ssize(receive->memory);
        other.unmatched.erase(receive);
        own.unmatched.erase(send);
        return true;
      }
    }
    return false;
  }

  static bool copy(const member& sender, std::span<std::byte> source, const member& receiver,
                   std::span<std::byte> target) {
    for (const auto& [one, memory] : {std::pair{&sender, source}, {&receiver, target}}) {
      if (source.size() != target.size() || !one->card->is_usable(memory)) {
        one->card->break_context("NCCL was given sizes that differ, or memory that was not the card's");
        return false;
      }
    }
    std::ranges::copy(source, target.begin());
    target.back() ^= receiver.flips_a_bit ? std::byte{1} : std::byte{};
    return true;
  }

  void run() {
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (auto& [card, queue] : running) {
        has_moved = (!queue.empty() && advance(*card, queue)) || has_moved;
      }
    }
    std::erase_if(running, [](const auto& entry) { return entry.second.empty(); });
  }
};

class fake_nccl final : public nccl {
public:
  fake_nccl(fake_driver& card, bool flips_a_bit, std::function<void()> pause)
      : card_{card}, flips_a_bit_{flips_a_bit}, pause_{std::move(pause)} {}

  ~fake_nccl() override {
    if (!made_.empty()) {
      card_.break_context("a communicator was left behind");
    }
  }

  fake_nccl(const fake_nccl&) = delete;
  fake_nccl& operator=(const fake_nccl&) = delete;

  [[nodiscard]] std::string unique_id() override {
    const std::lock_guard lock{all_.mutex};
    return fmt::format("{:0128}", ++all_.ids);
  }

  [[nodiscard]] handle init_rank(const std::string& id, int rank, int ranks) override {
    const std::lock_guard lock{all_.mutex};
    ++all_.joined[id];
    return made_.emplace_back(&all_.members.emplace_back(member{&card_, id, rank, ranks, flips_a_bit_}));
  }

  [[nodiscard]] bool is_settled(handle communicator) override {
    const std::lock_guard lock{all_.mutex};
    member& own = checked(communicator);
    if (card_.is_nccl_broken()) {
      fail(errc::system, "fake NCCL: the test has broken its network");
    }
    if (all_.joined.at(own.id) < own.ranks) {
      return false;
    }
    own.polls_to_settle -= own.polls_to_settle > 0 ? 1 : 0;
    if (own.polls_to_settle > 0) {
      return false;
    }
    if (own.unlaunched) {
      card_.hold(own.unlaunched->stream);
      all_.running[&card_].push_back(std::exchange(own.unlaunched, std::nullopt).value());
      all_.run();
    }
    return true;
  }

  void group_start() override { ++depth_; }

  void group_end() override {
    const std::lock_guard lock{all_.mutex};
    expect(depth_-- > 0, "a group has ended that had not started");
    if (depth_ == 0 && open_.owner != nullptr) {
      member& own = *open_.owner;
      own.polls_to_settle = 2;
      own.unlaunched = std::exchange(open_, {});
    }
  }

  void send(handle communicator, std::span<const std::byte> memory, int peer, stream_id stream) override {
    add(communicator, {{const_cast<std::byte*>(memory.data()), memory.size()}, true, peer}, stream);
  }

  void receive(handle communicator, std::span<std::byte> memory, int peer, stream_id stream) override {
    add(communicator, {memory, false, peer}, stream);
  }

  void abort(handle communicator) noexcept override {
    const std::lock_guard lock{all_.mutex};
    if (std::erase(made_, communicator) == 0 || depth_ > 0) {
      card_.break_context("a communicator was aborted twice, or within a group");
      return;
    }
    all_.running[&card_].remove_if([&](const group& one) {
      if (one.owner == communicator) {
        card_.let_go(one.stream, 0);
      }
      return one.owner == communicator;
    });
    all_.members.remove_if([&](const member& one) { return &one == communicator; });
    all_.run();
  }

  void pause() override { pause_(); }

private:
  void expect(bool holds, const std::string& breach) const {
    if (!holds) {
      card_.break_context(breach);
      fail(errc::system, "fake NCCL: {}", breach);
    }
  }

  member& checked(handle communicator) const {
    expect(std::ranges::count(made_, communicator) > 0, "a communicator was used after its abort");
    return *static_cast<member*>(communicator);
  }

  void add(handle communicator, const operation& next, stream_id stream) {
    group_start();
    {
      const std::lock_guard lock{all_.mutex};
      member& own = checked(communicator);
      expect(own.polls_to_settle == 0, "a call was made before the last had taken effect");
      expect(next.peer >= 0 && next.peer < own.ranks && next.peer != own.rank && !next.memory.empty(),
             "there is no such peer, or nothing to move");
      expect(open_.owner == nullptr || (open_.owner == &own && open_.stream == stream),
             "a group has several communicators or streams");
      open_.owner = &own;
      open_.stream = stream;
      open_.unmatched.push_back(next);
    }
    group_end();
  }

  fabric& all_ = fabric::all();
  fake_driver& card_;
  bool flips_a_bit_;
  std::function<void()> pause_;
  std::vector<handle> made_;
  int depth_ = 0;
  group open_;
};

}  // namespace

std::unique_ptr<nccl> make_fake_nccl(fake_driver& card, bool flips_a_bit, std::function<void()> pause) {
  return std::make_unique<fake_nccl>(card, flips_a_bit, std::move(pause));
}

}  // namespace troupe::gpu
