// Every instruction set that this machine can run, against plain scalar code.

#include <troupe/kernels/arithmetic/convert.hpp>
#include <troupe/kernels/arithmetic/update_rule.hpp>
#include <troupe/kernels/cpu/simd.hpp>

#include <hwy/targets.h>
#include <tests/support/awkward.hpp>

#include <bit>
#include <cfenv>
#include <cmath>
#include <random>
#include <set>

namespace troupe::test {
namespace {

float root(float value) {
  return std::sqrt(value);
}

#include <troupe/kernels/arithmetic/update_rules.inc>

constexpr std::array<std::int64_t, 7> lengths{0, 1, 7, 33, 511, 1025, 4099};

void on_every_target(const std::function<void()>& test) {
  std::set<std::string_view> seen;
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    seen.insert(cpu::instruction_set());
    BOOST_TEST_CONTEXT(hwy::TargetName(target)) {
      test();
    }
  }
  hwy::SetSupportedTargetsForTest(0);
  BOOST_TEST(seen.size() >= 2U, "the dispatch did not follow the target");
}

/// The fixed tree, as its definition reads.
template <class T, class Combine>
T by_tree(std::span<const T> terms, const Combine& combine) {
  if (terms.size() == 1) {
    return terms[0];
  }
  const std::size_t split = std::bit_floor(terms.size() - 1);
  return combine(by_tree(terms.first(split), combine), by_tree(terms.subspan(split), combine));
}

template <class T>
T combine(reduce_op op, T left, T right) {
  if (op == reduce_op::min || op == reduce_op::max) {
    if (std::isnan(static_cast<double>(left)) || std::isnan(static_cast<double>(right))) {
      return std::numeric_limits<T>::quiet_NaN();
    }
    return (op == reduce_op::min ? left < right : left > right) ? left : right;
  }
  if constexpr (std::integral<T>) {
    const auto a = static_cast<std::uint64_t>(+left);
    const auto b = static_cast<std::uint64_t>(+right);
    const std::array outcomes{a + b, a + b, a * b, a, a, a & b, a | b, a ^ b};
    return static_cast<T>(outcomes.at(static_cast<std::size_t>(op)));
  } else {
    return op == reduce_op::product ? left * right : left + right;
  }
}

template <class T>
void check_reduction(reduce_op op, std::size_t inputs, std::int64_t length, std::mt19937_64& random) {
  using wide = std::conditional_t<detail::half_float<T>, float, T>;
  std::vector<array> terms;
  std::vector<const std::byte*> starts;
  starts.reserve(inputs);
  for (std::size_t i = 0; i < inputs; ++i) {
    starts.push_back(terms.emplace_back(awkward<T>(length, random)).bytes().data());
  }
  std::vector<T> expected;
  std::vector<wide> column(inputs);
  for (std::int64_t i = 0; i < length; ++i) {
    std::ranges::transform(starts, column.begin(), [&](const std::byte* start) {
      return convert<wide>(reinterpret_cast<const T*>(start)[i]);
    });
    const wide total = by_tree<wide>(column, [&](wide left, wide right) { return combine(op, left, right); });
    expected.push_back(
        convert<T>(op == reduce_op::average ? static_cast<wide>(total / static_cast<wide>(inputs)) : total));
  }
  const array& output = terms.back();  // In place.
  cpu::reduce({op, element_type_of<T>, sum_tree{inputs}, starts, output.writable().writable_data()}, 0,
              length);
  BOOST_TEST(first_difference<T>(output.values<T>(), expected) == -1,
             to_string(output.spec())
                 << " " << detail::reduce_op_names.at(static_cast<int>(op)) << " of " << inputs);
}

template <update_rule Rule>
void check_update(std::size_t inputs, std::int64_t length, bool has_decay, std::mt19937_64& random) {
  const bool multiplies = random() % 2 == 0;
  const update_constants<float> constants{
      multiplies ? 4.0F : 3.0F, 0.01F, 0.97F, 1e-8F, 0.9F, 0.1F, 0.999F, 0.001F, 1.7F, has_decay, false};
  std::vector<array> gradients;
  std::vector<const float*> starts;
  starts.reserve(inputs);
  for (std::size_t i = 0; i < inputs; ++i) {
    starts.push_back(gradients.emplace_back(awkward<float>(length, random)).values<float>().data());
  }
  std::vector<array> actual;  // The weights, two arrays of state, and a copy.
  std::vector<std::vector<float>> expected;
  for (int i = 0; i < 4; ++i) {
    for (float& value : actual.emplace_back(awkward<float>(length, random)).writable().values<float>()) {
      value = i > 0 ? std::abs(value) : value;  // Or half of the roots would be NaN.
    }
    expected.push_back(values_of<float>(actual.back()));
  }
  std::vector<float> column(inputs);
  for (std::int64_t i = 0; i < length; ++i) {
    std::ranges::transform(starts, column.begin(), [&](const float* start) { return start[i]; });
    apply_rule<Rule>(constants, by_tree<float>(column, std::plus{}), expected[0][i], expected[1][i],
                     expected[2][i]);
  }
  expected[3] = expected[0];

  const auto start_of = [&](int index) { return actual[index].writable().values<float>().data(); };
  const std::array copies{start_of(3)};
  std::fesetround(FE_UPWARD);  // The caller's mode must not matter.
  update_constants<float> given = constants;
  given.divisor = multiplies ? 0.25F : given.divisor;
  given.multiplies = multiplies;
  cpu::update({Rule,
               given,
               sum_tree{inputs},
               starts,
               start_of(0),
               {start_of(1), start_of(2)},
               copies,
               random() % 2 == 0},
              0, length);
  BOOST_TEST(std::fegetround() == FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  for (int i = 0; i < 4; ++i) {
    BOOST_TEST(first_difference<float>(actual[i].values<float>(), expected[i]) == -1,
               "rule " << static_cast<int>(Rule) << ", array " << i);
  }
}

void for_each_type(const auto& test) {
  for (int type = 0; type < detail::element_type_count; ++type) {
    visit(static_cast<element_type>(type), test);
  }
}

/// Checks every value of a 16-bit type, and the floats around the middle of each two neighbours.
template <class Half>
void check_rounding(std::uint16_t infinity) {
  int wrong = 0;
  for (std::uint16_t low = 0; low + 1 < infinity; ++low) {
    const auto high = static_cast<std::uint16_t>(low + 1);
    const double middle = (double{static_cast<float>(Half{low})} + static_cast<float>(Half{high})) / 2;
    const auto narrow = static_cast<float>(middle);
    const bool right = Half::from(static_cast<float>(Half{low})).bits == low &&
                       Half::from(narrow).bits == (low % 2 == 0 ? low : high) &&
                       Half::from(std::nextafter(narrow, 0.0F)).bits == low &&
                       Half::from(std::nextafter(narrow, INFINITY)).bits == high &&
                       convert<Half>(std::nextafter(middle, 0.0)).bits == low &&
                       convert<Half>(std::nextafter(middle, 1e300)).bits == high;
    wrong += right ? 0 : 1;
  }
  BOOST_TEST(wrong == 0);
  BOOST_TEST(Half::from(-std::numeric_limits<float>::max()).bits == (infinity | 0x8000U));
  BOOST_TEST(std::isnan(static_cast<float>(Half::from(std::bit_cast<float>(0x7F80'0001U)))));
}

BOOST_AUTO_TEST_SUITE(simd_test)

BOOST_AUTO_TEST_CASE(optimizers) {
  std::mt19937_64 random{1};
  on_every_target([&] {
    using enum update_rule;
    for (const auto check :
         {check_update<sgd>, check_update<momentum>, check_update<nesterov>, check_update<adagrad>,
          check_update<adadelta>, check_update<rmsprop>, check_update<adam>, check_update<adamw>}) {
      for (const std::int64_t length : lengths) {
        for (const std::size_t inputs : {1, 2, 5}) {
          check(inputs, length, random() % 2 == 0, random);
        }
      }
    }
  });
}

BOOST_AUTO_TEST_CASE(reductions) {
  std::mt19937_64 random{2};
  on_every_target([&] {
    for_each_type([&]<class T>(T) {
      for (std::size_t index = 0; index < detail::reduce_op_names.size(); ++index) {
        const auto op = static_cast<reduce_op>(index);
        if (is_float(element_type_of<T>) ? op >= reduce_op::bit_and : op == reduce_op::average) {
          CHECK_THROWS("is not defined for", cpu::check_reduction(op, element_type_of<T>));
          continue;
        }
        for (const std::int64_t length : lengths) {
          check_reduction<T>(op, 1 + (random() % 7), length, random);
        }
      }
    });
  });
}

BOOST_AUTO_TEST_CASE(casts) {
  std::mt19937_64 random{3};
  on_every_target([&] {
    for_each_type([&]<class From>(From) {
      const array source = awkward<From>(1025, random);
      for_each_type([&]<class To>(To) {
        std::vector<To> expected;
        std::ranges::transform(source.values<From>(), std::back_inserter(expected), convert<To, From>);
        const array target = awkward<To>(source.size(), random);
        cpu::cast(source.type(), source.bytes().data(), target.type(), target.writable().writable_data(),
                  source.size());
        BOOST_TEST(first_difference<To>(target.values<To>(), expected) == -1,
                   to_string(source.type()) << " to " << to_string(target.type()));
      });
    });
  });
}

BOOST_AUTO_TEST_CASE(the_finite_check_finds_one_value_anywhere) {
  on_every_target([] {
    std::vector<float> values(67, std::numeric_limits<float>::max());
    BOOST_TEST(cpu::all_finite(values));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = i % 2 == 0 ? -INFINITY : NAN;
      BOOST_TEST(!cpu::all_finite(values));
      values[i] = -1e-40F;
    }
  });
}

BOOST_AUTO_TEST_CASE(halves_round_once_to_nearest_even) {
  BOOST_TEST(static_cast<float>(float16{0x3C01}) == 1 + 0x1p-10F);
  BOOST_TEST(static_cast<float>(float16{1}) == 0x1p-24F);
  BOOST_TEST(float16::from(65520).bits == 0x7C00U);
  check_rounding<float16>(0x7C00);
  check_rounding<bfloat16>(0x7F80);
}

BOOST_AUTO_TEST_CASE(floats_saturate_as_integers) {
  BOOST_TEST(convert<std::int32_t>(0x1p31F) == std::numeric_limits<std::int32_t>::max());
  BOOST_TEST(convert<std::uint8_t>(-3.0) == 0);
  BOOST_TEST(convert<std::int64_t>(NAN) == 0);
  BOOST_TEST(convert<std::int16_t>(-2.9F) == -2);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
