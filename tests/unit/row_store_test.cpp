#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/cpu/simd.hpp>

#include <boost/test/unit_test.hpp>
#include <tests/support/checks.hpp>

#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <set>

namespace troupe::test {
namespace {

using key_list = std::vector<std::uint64_t>;

proto::Catalog::Table table_of_width(std::int64_t width) {
  proto::Catalog::Table table;
  table.set_width(width);
  return table;
}

/// The rules of admission and eviction, written as plainly as they can be.
struct plain_table {
  struct entry {
    std::int64_t stamp;
    float count;
  };
  using entries = std::map<std::uint64_t, entry>;

  void update(const key_list& keys, std::int64_t version) {
    for (const std::uint64_t key : keys) {
      entry& own = rows.contains(key) ? rows[key] : candidates[key];
      own = {version, own.count + 1};
      if (!rows.contains(key) && own.count >= static_cast<float>(limits.admit_after())) {
        rows[key] = {version, 1};
        candidates.erase(key);
      }
    }
  }

  void evict(entries& all, std::int64_t version) const {
    std::erase_if(all, [&](const auto& one) {
      return limits.evict_after() > 0 && version - one.second.stamp >= limits.evict_after();
    });
    for (int bucket = 0; bucket < buckets && limits.max_rows() > 0; ++bucket) {
      std::set<std::pair<std::int64_t, std::uint64_t>> ages;
      for (const auto& [key, own] : all) {
        if (bucket_of(key, buckets) == bucket) {
          ages.emplace(own.stamp, key);
        }
      }
      while (std::ssize(ages) > (limits.max_rows() + buckets - 1 - bucket) / buckets) {
        all.erase(ages.extract(ages.begin()).value().second);
      }
    }
  }

  static constexpr int buckets = 3;
  proto::Catalog::Table limits;
  entries rows;
  entries candidates;
};

BOOST_AUTO_TEST_SUITE(row_store_test)

BOOST_AUTO_TEST_CASE(a_snapshot_of_rows_does_not_see_later_changes) {
  row_store store{table_of_width(100'000), 200'000, 1};  // So that the rows take several pages.
  key_list keys(20);
  std::iota(keys.begin(), keys.end(), 0);
  const auto fill = [&](std::size_t count, float value) {
    for (float* row : store.open(std::span<const std::uint64_t>{keys}.first(count), 1)) {
      std::fill_n(row, 100'000, value);
    }
  };
  fill(18, 1);
  const row_pages snapshot = store.rows();
  fill(20, 2);
  BOOST_TEST(snapshot.keys().size() == 18U);
  for (std::size_t place = 0; place < 18; ++place) {
    BOOST_TEST((snapshot.row(place)[99'999] == 1 && store.rows().row(place)[99'999] == 2 &&
                store.rows().row(place)[199'999] == 0));
  }
}

BOOST_AUTO_TEST_CASE(rows_that_move_between_stores_keep_their_values_and_state) {
  CHECK_PROPERTY([](const std::set<std::uint64_t>& distinct) {
    constexpr std::int64_t width = 200'000;  // So that the rows take several pages.
    row_store source{table_of_width(width), 2 * width, 2};
    row_store target{table_of_width(width), 2 * width, 2};
    const std::vector keys(distinct.begin(),
                           std::next(distinct.begin(), std::min<std::ptrdiff_t>(std::ssize(distinct), 9)));
    float number = 0;
    for (float* row : source.open(keys, 1)) {
      row[width] = number++;
    }
    const auto moves = [](std::uint64_t key) { return bucket_of(key, 2) == 0; };
    target.adopt(source.copy_out(moves));
    source.remove(moves);
    RC_ASSERT(source.rows().keys().size() + target.rows().keys().size() == keys.size());
    for (std::size_t row = 0; row < keys.size(); ++row) {
      const std::span key{&keys[row], 1};
      RC_ASSERT((moves(keys[row]) ? source : target).count_missing(key) == 1);
      RC_ASSERT((moves(keys[row]) ? target : source).open(key, 2)[0][width] == static_cast<float>(row));
    }
  });
}

BOOST_AUTO_TEST_CASE(admission_and_eviction_follow_the_plain_rules_through_removals_and_moves) {
  CHECK_PROPERTY([](unsigned seed) {
    std::mt19937 random{seed};
    const auto below = [&](int end) { return static_cast<std::int64_t>(random() % end); };
    plain_table plain{table_of_width(1)};
    plain.limits.set_admit_after(below(2) * (2 + below(2)));
    plain.limits.set_evict_after(below(2) * (1 + below(12)));
    plain.limits.set_max_rows(below(2) * (3 + below(40)));
    row_store store{plain.limits, 1, plain_table::buckets};
    const auto all = [](std::uint64_t) { return true; };
    const auto some_keys = [&](int most) {
      std::set<std::uint64_t> keys;
      std::generate_n(std::inserter(keys, keys.end()), below(most), [&] { return below(90); });
      return key_list{keys.begin(), keys.end()};
    };
    for (std::int64_t version = 1; version < 80; ++version) {
      const key_list keys = some_keys(30);
      const key_list removed = some_keys(seed % 2 == 0 ? 2 : 40);
      plain.update(keys, version);
      for (plain_table::entries* entries : {&plain.rows, &plain.candidates}) {
        std::ranges::for_each(removed, [&](std::uint64_t key) { entries->erase(key); });
        plain.evict(*entries, version);
      }

      const row_batch admitted = store.admit(
          {key_array(keys), array::zeros({element_type::float32, {std::ssize(keys), 1}})}, version);
      std::ranges::for_each(store.open(key_span::of(admitted.keys), version), [](float* row) { ++*row; });
      store.edit({key_array(removed), array::zeros({element_type::float32, {std::ssize(removed), 0}})},
                 version);
      store.evict(std::array{0, 1, 2}, version);
      if (below(20) == 0) {
        row_store heir{plain.limits, 1, plain_table::buckets};
        heir.adopt(store.copy_out(all));
        store = std::move(heir);
      }

      RC_ASSERT(store.rows().keys().size() == plain.rows.size());
      RC_ASSERT(store.snapshot().candidates.keys().size() == plain.candidates.size());
      for (const auto& [key, own] : plain.rows) {
        float value = 0;
        store.read({&key, 1}, {&value, 1});
        RC_ASSERT(value == own.count);
      }
    }
  });
}

BOOST_AUTO_TEST_CASE(rows_updated_in_place_get_the_bits_of_a_dense_update) {
  CHECK_PROPERTY([](unsigned seed) {
    std::mt19937 random{seed};
    const auto rule = static_cast<update_rule>(random() % 8);
    const std::size_t width = 1 + (random() % 40);
    const auto some = [&] { return std::uniform_real_distribution<float>{0.1F, 0.9F}(random); };
    const update_constants<float> constants{some(), some(), some(), some(), some(),
                                            some(), some(), some(), some(), seed % 2 == 0};
    std::vector<float> row(3 * width);
    std::vector<float> gradient(width);
    std::ranges::generate(row, some);
    std::ranges::generate(gradient, some);
    std::vector dense = row;
    const std::array<const float*, 1> gradients{gradient.data()};
    cpu::update(
        cpu::weight_update<float>{
            rule, constants, sum_tree{1}, gradients, dense.data(), {&dense[width], &dense[2 * width]}},
        0, static_cast<std::int64_t>(width));
    cpu::update_rows({rule, constants}, std::array{row.data()}, gradient.data(), width);
    RC_ASSERT(same_bits(row, dense));
  });
}

BOOST_AUTO_TEST_CASE(row_wise_adagrad_divides_by_the_root_of_the_summed_mean_squares) {
  for (const std::size_t width : {1, 7, 8, 19, 64}) {
    std::vector<float> row(width + 1, 1);  // Its state too.
    std::vector<float> gradient(width);
    std::iota(gradient.begin(), gradient.end(), 2);
    const double squares = std::inner_product(gradient.begin(), gradient.end(), gradient.begin(), 0.0) / 4;
    const double state = 1 + (squares / static_cast<double>(width));
    cpu::update_rows({update_rule::adagrad, {.divisor = 2, .rate = 0.5, .epsilon = 0.25}, true},
                     std::array{row.data()}, gradient.data(), width);
    BOOST_TEST(std::abs((row[width] / state) - 1) < 1e-6);
    for (std::size_t i = 0; i < width; ++i) {
      BOOST_TEST(std::abs(row[i] - (1 - (0.5 * (gradient[i] / 2) / (std::sqrt(state) + 0.25)))) < 1e-6);
    }
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
