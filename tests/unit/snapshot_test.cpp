#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/actors/recovery/placement.hpp>

#include <boost/test/unit_test.hpp>
#include <tests/support/checks.hpp>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <vector>

namespace troupe::test {
namespace {

row_store empty_rows() {
  proto::Catalog::Table table;
  table.set_width(2);
  return {table, 2};
}

void fill_rows(row_store& store, const std::set<std::uint64_t>& keys, float value) {
  const row_store::batch taken = store.take(std::vector(keys.begin(), keys.end()));
  std::ranges::for_each(
      taken.slots, [value](const array& slot) { std::ranges::fill(slot.writable().values<float>(), value); });
  store.put_back(taken);
}

std::map<std::uint64_t, std::vector<float>> contents_of(const row_pages& rows) {
  std::map<std::uint64_t, std::vector<float>> all;
  for (std::size_t place = 0; place < rows.keys().size(); ++place) {
    all[rows.keys()[place]].assign(rows.row(place), rows.row(place) + 4);
  }
  return all;
}

BOOST_AUTO_TEST_SUITE(snapshot_test)

BOOST_AUTO_TEST_CASE(rows_go_back_to_either_mark_and_a_copy_follows_their_changes) {
  CHECK_PROPERTY([](bool to_older) {
    row_store store = empty_rows();
    float value = 0;
    const auto train = [&] {
      for (int push = *rc::gen::inRange(0, 4); push > 0; --push) {
        fill_rows(store,
                  *rc::gen::container<std::set<std::uint64_t>>(*rc::gen::inRange(0, 8),
                                                               rc::gen::resize(100, rc::gen::inRange(0, 30))),
                  ++value);
      }
    };
    train();
    row_pages copy{4, 1};
    copy.apply(store.changes(true));
    for (int round = 0; round < 3; ++round) {
      const std::int64_t older = store.mark();
      const auto before = contents_of(store.rows());
      RC_ASSERT(contents_of(copy) == before);
      train();
      const row_changes changes = store.changes(false);
      const std::int64_t newer = store.mark();
      const auto after = contents_of(store.rows());
      train();
      if (!to_older) {
        copy.apply(changes);
        store.forget_before(newer);
      }
      store.roll_back(to_older ? older : newer);
      RC_ASSERT(contents_of(store.rows()) == (to_older ? before : after));
      std::vector<std::uint64_t> keys(30);
      std::iota(keys.begin(), keys.end(), 0);
      RC_ASSERT(store.count_missing(keys) == 30 - std::ssize(store.rows().keys()));
    }
  });
}

BOOST_AUTO_TEST_CASE(a_snapshot_holds_only_the_rows_that_were_touched) {
  row_store store = empty_rows();
  std::vector<std::uint64_t> keys(100'000);
  std::iota(keys.begin(), keys.end(), 0);
  store.put_back(store.take(keys));
  std::ignore = store.mark();
  fill_rows(store, {5, 70'000, 200'000}, 1);
  fill_rows(store, {5, 200'000}, 2);
  const row_changes changes = store.changes(false);
  BOOST_TEST((changes.places.size() == 2 && changes.keys.size() == 1 && changes.values.size() == 12));
}

BOOST_AUTO_TEST_CASE(many_rows_are_adopted_in_place_and_still_copied_on_writing) {
  row_store source = empty_rows();
  std::vector<std::uint64_t> keys(600'000);  // More than two pages.
  std::iota(keys.begin(), keys.end(), 1);
  const row_store::batch taken = source.take(keys);
  std::iota(taken.slots[1].writable().values<float>().begin(),
            taken.slots[1].writable().values<float>().end(), 0.0F);
  source.put_back(taken);

  row_store store = empty_rows();
  fill_rows(store, {0}, -1);
  store.adopt(source.changes(true));
  const row_pages before = store.rows();
  fill_rows(store, {400'000}, -2);
  BOOST_TEST(std::ranges::all_of(
      keys, [&](std::uint64_t key) { return before.row(key)[2] == static_cast<float>(2 * (key - 1)); }));
  BOOST_TEST((store.rows().row(400'000)[2] == -2 && store.count_missing(keys) == 0));
}

BOOST_AUTO_TEST_CASE(copies_go_to_another_host_where_there_is_one) {
  const auto backups = [](const std::vector<std::string>& hosts, std::size_t shards) {
    std::vector<int> chosen;
    for (const auto& node : choose_backups(hosts, shards)) {
      chosen.push_back(node ? static_cast<int>(*node) : -1);
    }
    return chosen;
  };
  BOOST_TEST(backups({"a"}, 1) == (std::vector{-1}));
  BOOST_TEST(backups({"a", "a", "a"}, 3) == (std::vector{1, 2, 0}));
  BOOST_TEST(backups({"a", "a", "b", "b"}, 4) == (std::vector{2, 3, 0, 1}));
  BOOST_TEST(backups({"a", "a", "a", "b"}, 2) == (std::vector{3, 3}));
  BOOST_TEST(backups({"a", "a", "a", "a"}, 2) == (std::vector{1, 0}));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
