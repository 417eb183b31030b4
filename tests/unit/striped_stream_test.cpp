#include <troupe/runtime/lanes/striped_stream.hpp>
#include <troupe/runtime/lanes/tcp_lane.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/narrow_wire.hpp>

#include <atomic>
#include <cstring>
#include <random>
#include <set>

namespace troupe::test {
namespace {

constexpr std::size_t block = striped_stream::block_size;

struct striped_wire {
  /// Each stripe holds that many bytes on their way.
  striped_wire(const std::vector<std::size_t>& capacities, thread_pool& threads) {
    std::vector<std::unique_ptr<stream>> nears;
    std::vector<std::unique_ptr<stream>> fars;
    for (const std::size_t capacity : capacities) {
      wires.push_back(std::make_unique<narrow_wire>(capacity));
      nears.push_back(std::move(wires.back()->near));
      fars.push_back(std::move(wires.back()->far));
      far_ends.push_back(static_cast<narrow_stream*>(fars.back().get()));
    }
    near = std::make_unique<striped_stream>(std::move(nears), threads);
    far = std::make_unique<striped_stream>(std::move(fars), threads);
  }

  std::vector<std::unique_ptr<narrow_wire>> wires;
  std::vector<narrow_stream*> far_ends;
  std::unique_ptr<stream> near;
  std::unique_ptr<stream> far;
};

std::vector<std::byte> random_bytes(std::size_t size, std::mt19937& random) {
  std::vector<std::byte> bytes(size);
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
  return bytes;
}

BOOST_AUTO_TEST_SUITE(striped_stream_test)

BOOST_AUTO_TEST_CASE(bytes_arrive_in_order_however_the_stripes_and_the_calls_cut_them) {
  for (unsigned seed = 1; seed <= 40; ++seed) {
    std::mt19937 random{seed};
    const auto any_size = [&] {
      const std::array<std::size_t, 5> sizes{1 + (random() % 100), block, block + 1, 1 + (random() % block),
                                             1 + (random() % (9 * block))};
      return sizes.at(random() % sizes.size());
    };
    std::vector<std::size_t> capacities(2 + (random() % 4));
    std::ranges::generate(capacities, [&] { return 2000 + any_size(); });
    thread_pool threads{1 + static_cast<int>(random() % 4), std::chrono::microseconds{seed % 2 * 50}};
    striped_wire wire{capacities, threads};

    const std::vector<std::byte> sent = random_bytes(random() % (20 * block), random);
    std::vector<std::byte> received;
    std::vector<std::byte> target;  // A new one for each message, as a lane has.
    std::size_t filled = 0;
    for (std::size_t written = 0; received.size() < sent.size();) {
      const std::span part = std::span{sent}.subspan(written, std::min(any_size(), sent.size() - written));
      const std::size_t cut = random() % (part.size() + 1);
      written += wire.near->write_both(part.first(cut), part.subspan(cut)).value();
      if (target.empty()) {
        target.resize(std::min(any_size(), sent.size() - received.size()));
      }
      filled += wire.far->read(std::span{target}.subspan(filled)).value();
      if (filled == target.size()) {
        received.insert(received.end(), target.begin(), target.end());
        target.clear();
        filled = 0;
      }
    }
    BOOST_TEST((received == sent), "seed " << seed);
  }
}

BOOST_AUTO_TEST_CASE(a_lane_keeps_the_end_of_an_array_that_has_overtaken_a_short_gap) {
  struct receiver final : lane_events {
    void on_bytes(std::span<const std::byte> bytes) override {
      std::memmove(landing().data(), bytes.data(), bytes.size());
      filled += bytes.size();
    }
    void on_room() override {}
    std::span<std::byte> landing() override { return std::span{array}.subspan(filled); }
    void on_end(const error& reason) override { throw reason; }

    std::vector<std::byte> array = std::vector<std::byte>(block + 100);
    std::size_t filled = 0;
  } events;
  std::mt19937 random{1};
  const std::vector<std::byte> sent = random_bytes(events.array.size(), random);
  thread_pool threads{1};
  striped_wire wire{{block - 4000, block}, threads};
  tcp_lane pipe{std::move(wire.far), events};
  for (std::size_t written = 0; written < sent.size(); pipe.drain()) {
    written += wire.near->write(std::span{sent}.subspan(written)).value();
  }
  BOOST_TEST((events.array == sent));
}

BOOST_AUTO_TEST_CASE(what_precedes_a_broken_stripe_is_read_before_its_error) {
  std::mt19937 random{1};
  const std::vector<std::byte> sent = random_bytes(3 * block, random);
  thread_pool threads{2};
  striped_wire wire{{block, 500, block}, threads};
  BOOST_TEST(wire.near->write(sent).value() == block + 500);
  wire.far_ends[1]->broken = true;
  std::vector<std::byte> received(sent.size());
  BOOST_TEST(wire.far->read(received).value() == block + 500);
  BOOST_TEST(std::ranges::equal(std::span{received}.first(block + 500), std::span{sent}.first(block + 500)));
  CHECK_THROWS("it was reset", wire.far->read(std::span{received}.subspan(block + 500)).value());
}

BOOST_AUTO_TEST_CASE(a_large_write_is_on_all_stripes_at_once_and_a_small_one_on_the_callers_thread) {
  struct meeting_stream final : narrow_stream {
    using narrow_stream::narrow_stream;
    result<std::size_t> write(std::span<const std::byte> source) override {
      writer = std::this_thread::get_id();
      const auto limit = std::chrono::steady_clock::now() + std::chrono::seconds{10};
      for (++*arrived; *arrived < 3 && std::chrono::steady_clock::now() < limit;) {
        std::this_thread::yield();
      }
      return source.size();
    }
    std::atomic<int>* arrived = nullptr;
    std::thread::id writer;
  };
  std::atomic<int> arrived = 0;
  byte_queue unused;
  std::vector<meeting_stream*> stripes;
  std::vector<std::unique_ptr<stream>> owned;
  for (int index = 0; index < 3; ++index) {
    auto made = std::make_unique<meeting_stream>(unused, unused, 0, false);
    made->arrived = &arrived;
    stripes.push_back(made.get());
    owned.push_back(std::move(made));
  }
  thread_pool threads{3};
  striped_stream whole{std::move(owned), threads};
  const std::vector<std::byte> bytes(3 * block);
  BOOST_TEST(whole.write(bytes).value() == bytes.size());
  BOOST_TEST((std::set{stripes[0]->writer, stripes[1]->writer, stripes[2]->writer}.size() == 3));
  BOOST_TEST(whole.write(std::span{bytes}.first(100)).value() == 100);
  BOOST_TEST(stripes[0]->writer == std::this_thread::get_id());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
