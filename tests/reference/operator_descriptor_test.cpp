#include <troupe/kernels/layers.hpp>

#include <google/protobuf/text_format.h>
#include <tests/support/checks.hpp>

namespace troupe::test {
namespace {

void check_whole(const operator_descriptor& built, const std::string& expected_text) {
  operator_descriptor expected;
  BOOST_REQUIRE(google::protobuf::TextFormat::ParseFromString(expected_text, &expected));
  BOOST_CHECK_MESSAGE(built == expected, built.DebugString());
}

operator_registry with_layers() {
  operator_registry registry = operator_registry::built_in();
  add_layers(registry);
  return registry;
}

BOOST_AUTO_TEST_SUITE(operator_descriptor_test)

BOOST_AUTO_TEST_CASE(every_schema_is_complete) {
  const std::vector<operator_schema> all = with_layers().schemas();
  BOOST_TEST(!all.empty());
  for (const operator_schema& schema : all) {
    BOOST_TEST(schema.IsInitialized());
  }
}

BOOST_AUTO_TEST_CASE(plain_slots) {
  const operator_schema schema = schema_builder{"test", ""}.input("X", "").input("Y", "").output("Z", "");
  check_whole(make_descriptor(schema, {{"X", "a"}, {"Y", "b"}, {"Z", "c"}}),
              R"(type: "test" inputs: ["a", "b"] outputs: "c")");
}

BOOST_AUTO_TEST_CASE(list_slots_with_one_name_each) {
  check_whole(with_layers().describe("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "y"}}),
              R"(type: "fc" inputs: ["x", "w", "b"] outputs: "y"
                 attributes { name: "input_format" type: INTS ints: [0, 1, 2, 3] })");
}

BOOST_AUTO_TEST_CASE(list_slots_in_any_order) {
  check_whole(with_layers().describe(
                  "fc", {{"X", {"x1", "x2", "x3"}}, {"b", "b"}, {"W", {"w1", "w2", "w3"}}, {"Y", "y"}}),
              R"(type: "fc" inputs: ["x1", "x2", "x3", "w1", "w2", "w3", "b"] outputs: "y"
                 attributes { name: "input_format" type: INTS ints: [0, 3, 6, 7] })");
}

BOOST_AUTO_TEST_CASE(attributes_keep_their_types_and_the_schemas_order) {
  using proto::Attribute;
  const operator_schema schema = schema_builder{"test", ""}
                                     .input("X", "")
                                     .attribute("one_int", Attribute::INT, "")
                                     .attribute("one_float", Attribute::FLOAT, "")
                                     .attribute("one_string", Attribute::STRING, "")
                                     .attribute("ints", Attribute::INTS, "")
                                     .attribute("floats", Attribute::FLOATS, "")
                                     .attribute("strings", Attribute::STRINGS, "");
  check_whole(make_descriptor(schema, {{"strings", {"a", "b", "c"}},
                                       {"X", "a"},
                                       {"one_float", 3.2},
                                       {"one_int", 10},
                                       {"one_string", "test_str"},
                                       {"ints", {0, 1, 2, 3, 4}},
                                       {"floats", {0.2, 3.2, 4.5}}}),
              R"(type: "test" inputs: "a"
                 attributes { name: "one_int" type: INT int_value: 10 }
                 attributes { name: "one_float" type: FLOAT float_value: 3.2 }
                 attributes { name: "one_string" type: STRING string_value: "test_str" }
                 attributes { name: "ints" type: INTS ints: [0, 1, 2, 3, 4] }
                 attributes { name: "floats" type: FLOATS floats: [0.2, 3.2, 4.5] }
                 attributes { name: "strings" type: STRINGS strings: ["a", "b", "c"] })");
}

BOOST_AUTO_TEST_CASE(a_temporary_output) {
  const operator_schema schema =
      schema_builder{"test", ""}.output("OUT", "").output("TMP", "", {.temporary = true}).output("OUT2", "");
  check_whole(
      make_descriptor(schema, {{"OUT", "a"}, {"OUT2", "b"}}),
      R"(type: "test" outputs: ["a", "@TEMP@", "b"] attributes { name: "temporary_index" type: INTS ints: 2 })");
}

BOOST_AUTO_TEST_CASE(an_operation_prints_its_variables) {
  const operator_registry registry = operator_registry::built_in();
  const operation op =
      registry.instantiate(registry.describe("add_two", {{"X", "a"}, {"Y", "b"}, {"Out", "z"}}));
  BOOST_TEST(to_string(op) == "Op(add_two), inputs:(a, b), outputs:(z).");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
