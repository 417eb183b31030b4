#include <troupe/actors/checkpoints/format/manifest.hpp>
#include <troupe/actors/parameters/client/catalog_builder.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/actors/parameters/shard/update_plan.hpp>
#include <troupe/actors/parameters/tables/row_store.hpp>
#include <troupe/kernels/arithmetic/exact_sum.hpp>
#include <troupe/kernels/arithmetic/sum_tree.hpp>

#include <fmt/format.h>
#include <tests/support/checks.hpp>

#include <numeric>

namespace troupe::test {
namespace {

BOOST_AUTO_TEST_SUITE(parameter_logic_test)

BOOST_AUTO_TEST_CASE(an_exact_sum_loses_no_term_and_depends_on_no_order) {
  exact_sum small_beside_large;
  small_beside_large.add(0x1p53);
  std::ranges::for_each(std::vector(6, 1.0), [&](double one) { small_beside_large.add(one); });
  BOOST_TEST(small_beside_large.total() == 0x1p53 + 6);
  small_beside_large.add(NAN);
  BOOST_TEST(std::isinf(small_beside_large.total()));

  CHECK_PROPERTY([](const std::vector<std::uint64_t>& patterns, unsigned seed) {
    std::mt19937_64 random{seed};
    exact_sum forwards;
    std::array<exact_sum, 3> parts;
    for (std::size_t i = 0; i < patterns.size(); ++i) {
      const auto term = [&](std::size_t at) {
        return std::bit_cast<double>(patterns[at] * 0x9E37'79B9'7F4A'7C15U % (std::uint64_t{2040} << 52U));
      };
      exact_sum alone;
      alone.add(term(i));
      RC_ASSERT(alone.total() == term(i));
      forwards.add(term(i));
      parts.at(random() % 3).add(term(patterns.size() - 1 - i));
    }
    parts[0].add(parts[2].digits());
    parts[0].add(parts[1].digits());
    RC_ASSERT(std::ranges::equal(parts[0].digits(), forwards.digits()));
  });
}

BOOST_AUTO_TEST_CASE(rates_follow_pytorch) {
  // From PyTorch 2.16: LinearLR for 3 steps, and then CosineAnnealingLR, LinearLR or StepLR.
  const std::vector<std::pair<optimizer_options, std::vector<double>>> recorded{
      {{.schedule = rate_schedule::cosine},
       {0.3, 0.271352549156, 0.196352549156, 0.103647450844, 0.0286474508438}},
      {{.schedule = rate_schedule::linear, .period = 4}, {0.3, 0.225, 0.15, 0.075, 0}},
      {{.schedule = rate_schedule::step, .period = 2, .factor = 0.5}, {0.3, 0.3, 0.15, 0.15, 0.075}},
      {{}, {0.3, 0.3, 0.3, 0.3, 0.3}}};
  for (auto [options, rates] : recorded) {
    options.rate = 0.3;
    options.warm_up = 3;
    rates.insert(rates.begin(), {0.1, 0.2, 0.3});
    const proto::Optimizer checked = check_optimizer(options, operator_registry::built_in(), 8);
    for (int step = 0; step < 8; ++step) {
      BOOST_TEST(std::abs(rate_at(checked, step) - rates[step]) < 1e-12);
    }
  }
}

BOOST_AUTO_TEST_CASE(the_default_rate_goes_by_the_type) {
  const auto rate_of = [](const optimizer_options& options) {
    return check_optimizer(options, operator_registry::built_in(), 1).rate();
  };
  BOOST_TEST((rate_of({}) == 0.01 && rate_of({.type = "adadelta"}) == 1));
  BOOST_TEST((rate_of({.type = "adam"}) == 0.001 && rate_of({.type = "adamw"}) == 0.001));
  BOOST_TEST(rate_of({.type = "adam", .rate = 0}) == 0);
}

BOOST_AUTO_TEST_CASE(shards_hold_equal_bytes_within_a_tenth) {
  const operator_registry operators = operator_registry::built_in();
  CHECK_PROPERTY([&] {
    const int shards = *rc::gen::inRange(1, 12);
    catalog_builder builder{operators, {}, std::nullopt};
    const int count = *rc::gen::inRange(1, 30);
    for (int i = 0; i < count; ++i) {
      const auto type = static_cast<element_type>(*rc::gen::inRange(0, detail::element_type_count));
      builder.add(std::to_string(i),
                  {type, {i == count / 2 ? 200'000 * shards : *rc::gen::inRange(0, 50'000)}}, std::nullopt);
    }
    const catalog contents{builder.finish({}, std::nullopt, non_finite::error)};
    std::vector<std::int64_t> bytes;
    std::int64_t next = 0;
    for (const range& held : contents.split(shards)) {
      RC_ASSERT((held.first == std::exchange(next, held.end) && held.first % 1024 == 0));
      bytes.push_back(0);
      for (int i = 0; i < count; ++i) {
        bytes.back() += contents.elements(i).within(held).size() * size_of(contents.spec(i).type);
      }
    }
    RC_ASSERT(next == contents.all_elements().end);
    RC_ASSERT(std::ranges::max(bytes) * 10 <= std::ranges::min(bytes) * 11);
  });
}

BOOST_AUTO_TEST_CASE(keys_in_a_row_or_with_a_stride_spread_evenly) {
  for (const unsigned shift : {0U, 3U, 32U}) {
    std::array<int, 8> counts{};
    for (std::uint64_t i = 0; i < 80'000; ++i) {
      ++counts.at(bucket_of(i << shift, 8));
    }
    BOOST_TEST(std::ranges::max(counts) < 10'400);
  }
}

BOOST_AUTO_TEST_CASE(a_keys_rows_are_summed_in_the_fixed_tree_of_their_slices) {
  CHECK_PROPERTY([](unsigned seed) {
    std::mt19937 random{seed};
    std::vector<std::pair<std::int64_t, row_batch>> batches;
    std::vector<std::int64_t> positions;
    std::vector<float> terms;
    for (std::int64_t position = 0; position < 40; position += 1 + static_cast<int>(random() % 5)) {
      terms.push_back(std::normal_distribution<float>{}(random));
      positions.push_back(position);
      batches.emplace_back(position, row_batch{std::vector<std::uint64_t>{7}, std::vector{terms.back()}});
    }
    std::array<float, sum_tree::max_depth> stack{};
    sum_tree{positions}.walk([&](std::size_t input, std::size_t depth) { stack.at(depth) = terms[input]; },
                             [&](std::size_t depth, bool) { stack.at(depth) += stack.at(depth + 1); });
    RC_ASSERT(values_of<float>(sum_rows(batches, 1).values) == std::vector{stack[0]});
  });
}

BOOST_AUTO_TEST_CASE(a_manifest_notices_any_flipped_bit_and_refuses_a_later_format) {
  const std::string text =
      manifest{.step = 3, .files = {{"shard-00000.safetensors", {}}, {"state.safetensors", {}}}}.encode();
  BOOST_TEST(manifest::decode(text).step == 3);
  for (std::size_t bit = 0; bit < text.size() * 8; ++bit) {
    std::string flipped = text;
    flipped[bit / 8] = static_cast<char>(flipped[bit / 8] ^ (1 << (bit % 8)));
    CHECK_THROWS("its checksum is wrong", manifest::decode(flipped));
  }
  const std::string later = "\n\"format\": 3}";
  CHECK_THROWS("it has format 3",
               manifest::decode(fmt::format(R"({{"checksum": "{:016x}",{})",
                                            checksum_of(std::as_bytes(std::span{later})), later)));
}

BOOST_AUTO_TEST_CASE(consistency_is_read_strictly) {
  for (const char* text : {"sync", "async", "stale:0", "stale:12"}) {
    BOOST_TEST(to_string(consistency::parse(text)) == text);
  }
  for (const char* text :
       {"", "stale", "stale:", "stale:-1", "stale:2x", "stale:99999999999999999999", "Sync"}) {
    CHECK_THROWS("is not sync, async, or stale:N", consistency::parse(text));
  }
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
