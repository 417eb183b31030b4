#include <troupe/kernels/operator_registry.hpp>

#include <tests/support/checks.hpp>

#include <algorithm>

namespace troupe::test {
namespace {

using proto::Attribute;
using names = std::vector<std::string>;

operator_registry registry_of(const operator_schema& schema) {
  operator_registry registry;
  registry.add({.schema = schema, .infer = [](operands<array_spec>&) {}});
  return registry;
}

operator_registry tuned() {
  return registry_of(
      schema_builder{"tuned", ""}
          .input("X", "")
          .attribute("factor", Attribute::DOUBLE, "", {.at_least = 0, .below = 1})
          .attribute("count", Attribute::INT, "", {.default_value = 3})
          .attribute("large", Attribute::INT64, "", {.default_value = 1LL << 40})
          .attribute("flag", Attribute::BOOL, "", {.default_value = true})
          .attribute("mode", Attribute::STRING, "", {.default_value = "fast", .allowed = {"fast", "exact"}}));
}

BOOST_AUTO_TEST_SUITE(descriptor_test)

BOOST_AUTO_TEST_CASE(every_slot_gets_its_names_back_whatever_the_order) {
  CHECK_PROPERTY([](unsigned seed) {
    schema_builder schema{"random", ""};
    std::vector<argument> arguments;
    const int slots = *rc::gen::inRange(1, 8);
    for (int slot = 0; slot < slots; ++slot) {
      const bool is_input = *rc::gen::arbitrary<bool>();
      const bool list = *rc::gen::arbitrary<bool>();
      const std::string name = (is_input ? "In" : "Out") + std::to_string(slot);
      is_input ? schema.input(name, "", {.list = list}) : schema.output(name, "", {.list = list});
      names variables(list ? *rc::gen::inRange(1, 4) : 1);
      std::ranges::generate(variables,
                            [&, count = 0]() mutable { return name + "_" + std::to_string(count++); });
      arguments.push_back({name, variables});
    }
    const operator_descriptor descriptor = make_descriptor(schema, arguments);
    std::shuffle(arguments.begin(), arguments.end(), std::mt19937{seed});
    RC_ASSERT(make_descriptor(schema, arguments) == descriptor);

    operator_descriptor travelled;
    RC_ASSERT(travelled.ParseFromString(descriptor.SerializeAsString()));
    const operation op = registry_of(schema).instantiate(travelled);
    for (const auto& [name, given] : arguments) {
      RC_ASSERT((name.starts_with("In") ? op.inputs(name) : op.outputs(name)) ==
                std::get<names>(given.value));
    }
  });
}

BOOST_AUTO_TEST_CASE(the_layout_comes_first_and_temporaries_get_unique_names) {
  const operator_registry registry = registry_of(schema_builder{"wide", ""}
                                                     .input("X", "", {.list = true})
                                                     .output("Out", "", {.list = true})
                                                     .output("Scratch", "", {.temporary = true})
                                                     .attribute("count", Attribute::INT, ""));
  const operator_descriptor descriptor =
      registry.describe("wide", {{"count", 1}, {"X", "x"}, {"Out", {"a", "b"}}});
  names order;
  for (const Attribute& attribute : descriptor.attributes()) {
    order.push_back(attribute.name());
  }
  BOOST_TEST(order == (names{"input_format", "output_format", "temporary_index", "count"}));
  BOOST_TEST(descriptor.attributes(2).ints(0) == 3);
  const operation first = registry.instantiate(descriptor);
  BOOST_TEST(first.temporaries() == std::vector<std::size_t>{2});
  BOOST_TEST(first.outputs("Scratch") != registry.instantiate(descriptor).outputs("Scratch"));
}

BOOST_AUTO_TEST_CASE(defaults_come_from_the_schema) {
  const operation op = tuned().instantiate(tuned().describe("tuned", {{"X", "x"}, {"factor", 0.1}}));
  BOOST_TEST(op.attribute<double>("factor") == 0.1);
  BOOST_TEST(op.attribute<std::int64_t>("count") == 3);
  BOOST_TEST(op.attribute<std::int64_t>("large") == 1LL << 40);
  BOOST_TEST(op.attribute<bool>("flag"));
}

BOOST_AUTO_TEST_CASE(a_mistake_names_the_operator_and_the_argument) {
  const auto with = [](const argument& extra) {
    return tuned().describe("tuned", {{"X", "x"}, {"factor", 0.5}, extra});
  };
  const auto with_factor = [](double factor) {
    return tuned().describe("tuned", {{"X", "x"}, {"factor", factor}});
  };
  CHECK_THROWS("operator tuned: unknown argument 'cuont'; did you mean 'count'?", with({"cuont", 1}));
  CHECK_THROWS("operator tuned: argument 'X' is repeated", with({"X", "y"}));
  CHECK_THROWS("operator tuned: 'count' is 1.5, but its type is int", with({"count", 1.5}));
  CHECK_THROWS("does not fit", with({"count", 1LL << 31}));
  CHECK_THROWS("'mode' cannot be 'exakt'; did you mean 'exact'?", with({"mode", "exakt"}));
  CHECK_THROWS("operator tuned: 'factor' must be below 1", with_factor(1));
  CHECK_THROWS("'factor' must be at least 0", with_factor(std::nan("")));
  CHECK_THROWS("operator tuned: argument 'factor' is missing", tuned().describe("tuned", {{"X", "x"}}));
  CHECK_THROWS("operator tuned: argument 'X' is missing", tuned().describe("tuned", {{"factor", 0}}));
  CHECK_THROWS("operator tuned: 'X' takes one variable",
               tuned().describe("tuned", {{"X", {"a", "b"}}, {"factor", 0}}));
  CHECK_THROWS("unknown operator 'tunde'; did you mean 'tuned'?", tuned().describe("tunde", {}));
}

BOOST_AUTO_TEST_CASE(a_descriptor_from_elsewhere_is_checked_too) {
  operator_descriptor descriptor = tuned().describe("tuned", {{"X", "x"}, {"factor", 0.5}});
  descriptor.mutable_attributes(0)->set_double_value(2);
  CHECK_THROWS("'factor' must be below 1", tuned().instantiate(descriptor));
  descriptor.add_inputs("y");
  CHECK_THROWS("2 names do not fit", tuned().instantiate(descriptor));
}

BOOST_AUTO_TEST_CASE(a_faulty_schema_is_refused) {
  operator_schema incomplete;
  incomplete.set_type("incomplete");
  CHECK_THROWS("comment is missing", registry_of(incomplete));
  CHECK_THROWS("'X' is taken", registry_of(schema_builder{"twice", ""}.input("X", "").output("X", "")));
  CHECK_THROWS("at least 1", registry_of(schema_builder{"low", ""}.attribute(
                                 "n", Attribute::INT, "", {.default_value = 0, .at_least = 1})));
  CHECK_THROWS("registered already", tuned().add(tuned().at("tuned")));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
