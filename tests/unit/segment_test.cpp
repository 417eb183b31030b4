#include <troupe/runtime/os/segment.hpp>

#include <sys/wait.h>
#include <tests/support/checks.hpp>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>

namespace troupe::test {
namespace {

bool is_all(std::span<const std::byte> bytes, int value) {
  return std::ranges::all_of(bytes, [value](std::byte one) { return one == static_cast<std::byte>(value); });
}

void fill(std::span<std::byte> bytes, int value) {
  std::ranges::fill(bytes, static_cast<std::byte>(value));
}

/// Three pages and a bit of ones, which a peer has mapped.
struct lent_ones {
  lent_ones() { fill(own, 1); }

  segment_table segments;
  std::shared_ptr<segment> home = segments.add((3 * page_size()) + 5, segment::on_fork::copy);
  std::span<std::byte> own = home->bytes();
  mapping peer{home->file()};
};

BOOST_FIXTURE_TEST_SUITE(segment_test, lent_ones)

BOOST_AUTO_TEST_CASE(after_a_recall_neither_side_sees_the_others_stores) {
  home->recall(own);
  fill(peer.bytes().first(page_size()), 2);
  BOOST_TEST(is_all(own, 1));
  fill(own, 3);
  BOOST_TEST(is_all(peer.bytes().subspan(page_size()), 1));
  BOOST_TEST(segments.find(own) == nullptr);
}

BOOST_AUTO_TEST_CASE(a_second_recall_keeps_what_was_written_since_the_first) {
  home->recall(own.subspan(page_size(), 10));
  fill(own, 3);
  home->recall(own);
  BOOST_TEST(is_all(own, 3));
}

BOOST_AUTO_TEST_CASE(pages_are_freed_with_their_segment_unless_a_borrower_was_left_with_them) {
  auto other = segments.add(100, segment::on_fork::ignore);
  const mapping other_peer{other->file()};
  fill(other->bytes(), 1);
  home->recall(own.first(1));
  home.reset();
  other.reset();
  BOOST_TEST((is_all(peer.bytes(), 1) && is_all(other_peer.bytes(), 0)));
}

BOOST_AUTO_TEST_CASE(renewed_memory_is_lent_again_and_out_of_reach_of_old_loans) {
  const segment_loan old{home, own};
  segments.renew(own);
  old.recall();
  fill(peer.bytes(), 2);
  BOOST_TEST((is_all(own, 1) && segments.find(own) == home && home->id() != old.id));
  fill(mapping{home->file()}.bytes(), 3);
  BOOST_TEST(is_all(own, 3));
}

BOOST_AUTO_TEST_CASE(each_forked_child_keeps_the_values_of_its_fork) {
  std::array<int, 2> go{};
  BOOST_TEST_REQUIRE(pipe(go.data()) == 0);
  std::vector<pid_t> children;
  for (const int value : {1, 2, 3}) {
    fill(own, value);
    if (value == 3) {
      home->recall(own.last(1));
    }
    if (children.emplace_back(fork()) == 0) {
      close(go[1]);
      char ignored = 0;
      const bool is_right = read(go[0], &ignored, 1) == 0 && is_all(own, value);
      fill(own, 9);
      _exit(is_right ? 0 : 1);
    }
  }
  fill(own, 4);
  std::ranges::for_each(go, close);
  for (const pid_t child : children) {
    int status = -1;
    BOOST_TEST((waitpid(child, &status, 0) == child && status == 0));
  }
  BOOST_TEST(is_all(own, 4));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
