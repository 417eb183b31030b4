#include <troupe/messages/array_view.hpp>

#include <fmt/format.h>
#include <tests/support/checks.hpp>

#include <numeric>

namespace troupe::test {
namespace {

array_view through_json(void* data, std::string_view typestr, std::string_view shape) {
  return array_view::from_array_interface(
      fmt::format(R"({{"version": 3, "typestr": "{}", "shape": {}, "data": [{}, false]}})", typestr, shape,
                  reinterpret_cast<std::uintptr_t>(data)));
}

BOOST_AUTO_TEST_SUITE(array_interface_test)

BOOST_AUTO_TEST_CASE(a_float_matrix_is_the_same_memory) {
  std::vector<float> storage(100);
  const array_view view = through_json(storage.data(), "<f4", "[10, 10]").with_rank(2);
  BOOST_TEST(view.shape() == (extents{10, 10}));
  BOOST_TEST(view.values<float>().data() == storage.data());
  BOOST_TEST(size_of(view.type()) == 4);
  BOOST_CHECK(view.type() == element_type::float32);
}

BOOST_AUTO_TEST_CASE(a_uint64_matrix) {
  std::vector<std::uint64_t> storage(100);
  const array_view view = through_json(storage.data(), "<u8", "[10, 10]");
  BOOST_TEST(size_of(view.type()) == 8);
  BOOST_CHECK(view.type() == element_type::uint64);
}

BOOST_AUTO_TEST_CASE(an_incomplete_object_is_refused_by_name) {
  const auto read = array_view::from_array_interface;
  CHECK_THROWS("missing key 'version'", read(R"({"shape": [16]})"));
  CHECK_THROWS("missing key 'data'", read(R"({"shape": [16], "version": 3})"));
  CHECK_THROWS("missing key 'typestr'", read(R"({"shape": [16], "version": 3, "data": [0, false]})"));
  CHECK_THROWS("null pointer",
               read(R"({"shape": [16], "version": 3, "data": [0, false], "typestr": "<f4"})"));
  std::vector<float> storage(160);
  BOOST_TEST(through_json(storage.data(), "<f4", "[16]").size() == 16);
}

BOOST_AUTO_TEST_CASE(elements_lie_in_c_order) {
  std::vector<float> storage(8);
  std::iota(storage.begin(), storage.end(), 1.0F);
  const array_view view = through_json(storage.data(), "<f4", "[4, 2]");
  for (std::int64_t i = 0; i < 4; ++i) {
    for (std::int64_t j = 0; j < 2; ++j) {
      BOOST_TEST(view.at<float>({i, j}) == storage[(2 * i) + j]);
    }
  }
}

BOOST_AUTO_TEST_CASE(a_column_and_a_row_are_lists) {
  std::vector<float> storage(1000);
  BOOST_TEST(through_json(storage.data(), "<f4", "[1000, 1]").with_rank(1).shape() == extents{1000});
  BOOST_TEST(through_json(storage.data(), "<f4", "[1, 1000]").with_rank(1).shape() == extents{1000});
}

static_assert(element_type_of<float> == element_type::float32);
static_assert(element_type_of<double> == element_type::float64);
static_assert(element_type_of<std::uint32_t> == element_type::uint32);
static_assert(element_type_of<std::uint64_t> == element_type::uint64);
static_assert(element_type_of<std::int32_t> == element_type::int32);
static_assert(element_type_of<std::int64_t> == element_type::int64);

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
