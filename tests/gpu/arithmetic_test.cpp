// Every operator on the target device, against the CPU's code without SIMD, which simd_test holds to the
// formulas.

#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/shard/optimizer.hpp>
#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/programs/workspace.hpp>

#include <hwy/targets.h>
#include <tests/gpu/target.hpp>
#include <tests/support/awkward.hpp>

#include <map>
#include <numeric>
#include <set>

namespace troupe::test {
namespace {

/// Around a pack, and beyond a tile of bytes.
constexpr std::array<std::int64_t, 5> list_lengths{0, 1, 7, 530, 16'403};

/// Where the variables start: at a pack, all equally far from one, or each at its own distance.
enum class alignment : std::uint8_t { whole, shifted, mixed };

std::vector<element_type> every_type() {
  std::vector<element_type> types(detail::element_type_count);
  std::ranges::generate(types, [next = 0]() mutable { return static_cast<element_type>(next++); });
  return types;
}

struct trial_bench {
  node home = node::join();
  device_manager devices = start_target(home);
  device target = devices.open(target_name());
  array_copier carrier{home};
  std::mt19937_64 random{7};

  std::map<std::string, array> given;
  std::vector<operator_descriptor> program;

  std::string give(array values) {
    return given.emplace("v" + std::to_string(given.size()), std::move(values)).first->first;
  }

  std::string give_awkward(element_type type, const extents& shape) {
    const std::int64_t size = array_spec{type, shape}.size();
    return give(visit(type, [&]<class T>(T) { return awkward<T>(size, random).reshaped(shape); }));
  }

  std::vector<std::string> give_several(std::size_t count, element_type type, const extents& shape) {
    std::vector<std::string> names(count);
    std::ranges::generate(names, [&] { return give_awkward(type, shape); });
    return names;
  }

  std::string give_tame(const extents& shape) {
    const array values = array::allocate({element_type::float32, shape});
    std::ranges::generate(values.writable().values<float>(),
                          [&] { return std::normal_distribution<float>{}(random); });
    return give(values);
  }

  void add(std::string_view type, const std::vector<argument>& arguments) {
    program.push_back(devices.operators().describe(type, arguments));
  }

  void add_step(const std::string& type, std::vector<argument> arguments, element_type element,
                const extents& shape) {
    for (const std::string& slot : optimizer_slots(devices.operators().at(type).schema)) {
      arguments.push_back({slot, give_awkward(element, shape)});
    }
    arguments.insert(arguments.end(), {{"rate", 0.03}, {"step", 3}});
    add(type, arguments);
  }

  std::map<std::string, array> run_reference() {
    device_context context{"CPU", make_cpu_backend(1), devices.operators()};
    workspace variables{context};
    std::set<std::string> names;
    for (const auto& [name, values] : given) {
      variables.write(*names.insert(name).first, values);
    }
    hwy::SetSupportedTargetsForTest(hwy::SupportedAndGeneratedTargets().back());
    for (const operator_descriptor& step : program) {
      variables.run(step);
      std::ranges::copy_if(step.outputs(), std::inserter(names, names.end()),
                           [](const std::string& name) { return !name.starts_with('@'); });
    }
    hwy::SetSupportedTargetsForTest(0);
    std::map<std::string, array> results;
    for (const std::string& name : names) {
      results.emplace(name, variables.read(name));
    }
    return results;
  }

  static std::int64_t first_fault(const array& got, const array& wanted, float tolerance) {
    if (tolerance > 0 && got.type() == element_type::float32) {
      const auto near = [=](float a, float b) { return std::abs(a - b) <= tolerance * (1 + std::abs(b)); };
      const auto fault = std::ranges::mismatch(got.values<float>(), wanted.values<float>(), near).in1;
      return fault == got.values<float>().end() ? -1 : fault - got.values<float>().begin();
    }
    return same_bits(got, wanted) ? -1 : visit(got.type(), [&]<class T>(T) {
      return first_difference<T>(got.values<T>(), wanted.values<T>());
    });
  }

  /// Runs the program in the device's own memory, compares every variable, and starts afresh.
  void check(float tolerance = 0) {
    const std::map<std::string, array> wanted = run_reference();
    for (const alignment layout : {alignment::whole, alignment::shifted, alignment::mixed}) {
      std::vector<array> memory;
      std::vector<binding> bindings;
      for (const auto& [name, values] : wanted) {
        const std::int64_t shift =
            layout == alignment::mixed ? std::ssize(memory) % 3 : static_cast<int>(layout);
        const array& own = memory.emplace_back(
            carrier.allocate(carrier.place_named(target_name()), {values.type(), {shift + values.size()}})
                .part(shift, values.size())
                .reshaped(values.shape()));
        if (given.contains(name)) {
          carrier.copy(given.at(name), own.writable());
        }
        bindings.push_back({name, own.writable()});
      }
      target.run(program, bindings);
      for (const auto& [name, view] : bindings) {
        const std::int64_t fault = first_fault(carrier.copy_of(view), wanted.at(name), tolerance);
        BOOST_TEST(fault == -1, program.front().ShortDebugString()
                                    << ": " << name << " " << to_string(view.spec()) << " differs at "
                                    << fault << " in layout " << static_cast<int>(layout));
      }
    }
    given.clear();
    program.clear();
  }
};

BOOST_FIXTURE_TEST_SUITE(arithmetic_test, trial_bench)

BOOST_AUTO_TEST_CASE(every_reduction_of_every_type) {
  for (const element_type type : every_type()) {
    for (const std::string op : is_float(type)
                                    ? std::vector{"sum", "average", "product", "min", "max"}
                                    : std::vector{"sum", "product", "min", "max", "and", "or", "xor"}) {
      for (const std::int64_t length : list_lengths) {
        add("reduce",
            {{"X", give_several(length > 1000 ? 2 : 5, type, {length})}, {"Out", "out"}, {"op", op}});
        check();
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(trees_of_any_depth) {
  for (const element_type type : {element_type::float16, element_type::bfloat16, element_type::float32}) {
    for (const std::size_t inputs : {1, 3, 6, 7, 8, 9, 17, 70}) {
      std::vector<std::string> names(inputs);
      std::ranges::generate(names, [&, next = 0]() mutable {
        add("cast",
            {{"X", give_tame({43})}, {"Out", "term" + std::to_string(++next)}, {"to", to_string(type)}});
        return program.back().outputs(0);
      });
      add("reduce", {{"X", names}, {"Out", "out"}, {"op", "average"}});
      check();
    }
  }
}

BOOST_AUTO_TEST_CASE(every_cast) {
  for (const element_type from : every_type()) {
    for (const element_type to : every_type()) {
      for (const std::int64_t length :
           {0, 3, 1100, from == element_type::float32 || to == element_type::float32 ? 16'403 : 9}) {
        add("cast", {{"X", give_awkward(from, {length})},
                     {"Out", "out" + std::to_string(length)},
                     {"to", to_string(to)}});
      }
      check();
    }
  }
}

BOOST_AUTO_TEST_CASE(adding_scaling_filling_and_the_finite_check) {
  for (const element_type type : every_type()) {
    for (const std::int64_t length : list_lengths) {
      const std::string x = give_awkward(type, {length});
      add("fill_like", {{"X", x}, {"Out", "filled"}, {"value", -2.75}});
      add("find_non_finite", {{"X", x}, {"Out", "first"}});
      add("find_non_finite", {{"X", "filled"}, {"Out", "none"}});
      if (is_float(type)) {
        add("scale", {{"X", x}, {"Out", "scaled"}, {"factor", 0.3}});
      }
      add("add_two", {{"X", x}, {"Y", "filled"}, {"Out", x}});
      check();
    }
  }
}

BOOST_AUTO_TEST_CASE(a_lone_nan_is_found_anywhere) {
  for (const std::size_t position : {0, 2, 3, 1023, 1024, 4095, 4096, 8199, 8201}) {
    std::vector<float> values(8202);
    values[position] = NAN;
    add("find_non_finite", {{"X", give(std::move(values))}, {"Out", "first"}});
    check();
  }
}

BOOST_AUTO_TEST_CASE(every_optimizer) {
  const std::vector<std::pair<std::string, std::vector<argument>>> rules{
      {"sgd", {}},     {"momentum", {}}, {"momentum", {{"nesterov", true}}},
      {"adagrad", {}}, {"adadelta", {}}, {"rmsprop", {}},
      {"adam", {}},    {"adamw", {}}};
  const std::vector<std::string> copies{"copy0", "copy1", "copy2", "copy3"};
  for (const auto& [type, settings] : rules) {
    for (const element_type element : {element_type::float32, element_type::float64}) {
      for (const std::int64_t length : {0, 1, 7, 530, 4101}) {
        std::vector arguments = settings;
        arguments.insert(
            arguments.end(),
            {{"Gradients", give_several(length % 4 + 1, element, {length})},
             {"Copies", std::vector(copies.begin(), copies.begin() + (length % 3) + (length % 2 * 2))},
             {"divisor", length == 530 ? 4 : 3},
             {"weight_decay", length == 7 ? 0 : 0.1}});
        add_step(type, arguments, element, {length});
        check();
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(partial_sums_at_any_positions) {
  for (int turn = 0; turn < 30; ++turn) {
    std::vector<std::int64_t> positions(1 + (random() % 14));
    std::ranges::generate(positions, [&, next = -1]() mutable { return next += 1 << (random() % 7); });
    std::vector<std::string> gradients(positions.size());
    std::ranges::generate(gradients, [&] { return give_tame({37}); });
    add("sgd",
        {{"Gradients", gradients}, {"positions", positions}, {"Weights", give_tame({37})}, {"rate", 1}});
    add("reduce",
        {{"X", gradients}, {"positions", positions}, {"op", "average"}, {"divisor", 77}, {"Out", "mean"}});
    add("square_sums", {{"Gradients", gradients}, {"positions", positions}, {"Out", "squares"}});
    check();
  }
}

BOOST_AUTO_TEST_CASE(many_small_tensors_some_of_which_depend_on_each_other) {
  for (int tensor = 0; tensor < 60; ++tensor) {
    const extents shape{tensor % 20 == 5 ? 5000 : 1 + static_cast<std::int64_t>(random() % 40)};
    const std::string copy = "copy" + std::to_string(tensor);
    add_step("adam", {{"Gradients", give_tame(shape)}, {"Copies", copy}}, element_type::float32, shape);
    if (tensor % 7 == 0) {  // It reads what the last wrote, and writes what that read.
      add("adam", {{"Gradients", copy},
                   {"Weights", program.back().inputs(0)},
                   {"Mean", give_tame(shape)},
                   {"MeanSquare", program.back().outputs(2)},
                   {"rate", 0.5}});
    }
  }
  check();
}

// The reference runs each operator by itself.
BOOST_AUTO_TEST_CASE(operators_that_differ_only_in_their_variables) {
  for (int turn = 0; turn < 20; ++turn) {
    const std::array pools{give_several(5, element_type::float32, {3}),
                           give_several(4, element_type::float32, {2, 9}),
                           give_several(4, element_type::float64, {3})};
    for (int use = 0; use < 60; ++use) {
      std::vector names = pools.at(random() % 4 % 3);
      std::ranges::shuffle(names, random);
      const std::string copy = random() % 4 == 0 ? "new " + std::to_string(use) : names[3];
      add("momentum", {{"Gradients", names[random() % 8 == 0 ? 1 : 0]},
                       {"Weights", names[1]},
                       {"Velocity", names[2]},
                       {"Copies", copy},
                       {"rate", static_cast<double>(random() % (turn + 1)) / 8}});
    }
    check();
  }
}

BOOST_AUTO_TEST_CASE(a_later_use_of_an_operator_is_checked_like_the_first) {
  for (const std::string name : {"g", "w", "v"}) {
    target.write(name, std::vector<float>{1, 1});
  }
  target.write("short", std::vector<float>{1});
  target.write("whole", std::vector<std::int32_t>{1, 1});
  const std::vector<float> fixed{1, 1};
  const array read_only = carrier.copy_of(fixed, carrier.place_named(target_name()));
  const auto run_after_three = [&](const char* gradient, const char* weights, const char* velocity) {
    std::vector steps(
        4, devices.operators().describe(
               "momentum",
               {{"Gradients", "g"}, {"Weights", "w"}, {"Velocity", "v"}, {"rate", 1}, {"momentum", 0}}));
    steps.back().set_inputs(0, gradient);
    steps.back().set_outputs(0, weights);
    steps.back().set_outputs(1, velocity);
    target.run(steps, std::vector<binding>{{"fixed", read_only}});
  };
  CHECK_THROWS("'Gradients' is float32[1], but must be float32[2]", run_after_three("short", "w", "v"));
  CHECK_THROWS("'Weights' is int32[2]", run_after_three("whole", "whole", "v"));
  CHECK_THROWS("unknown variable 'x'", run_after_three("g", "x", "v"));
  CHECK_THROWS("'w' is given for two outputs", run_after_three("g", "w", "w"));
  CHECK_THROWS("read-only", run_after_three("g", "fixed", "v"));
  BOOST_TEST(values_of<float>(target.read("w")) == (std::vector<float>{-14, -14}));
}

BOOST_AUTO_TEST_CASE(sparse_rows) {
  const std::vector<std::int64_t> rows{90, 3, 0, 41, 99};
  for (const std::string type : {"sgd", "adagrad", "adam"}) {
    for (const std::int64_t width : {1, 6, 64, 1000}) {
      add_step(type,
               {{"Gradients", give_several(2, element_type::float32, {5, width})},
                {"rows", rows},
                {"Copies", "copy"}},
               element_type::float32, {width == 1000 ? 100 : 101, width});
      check();
    }
  }
  target.write("table", array{std::vector<float>{1, 2, 3, 4, 5, 6}}.reshaped({3, 2}));
  target.write("slope", array{std::vector<float>{10, 20, 30, 40}}.reshaped({2, 2}));
  const auto step = [&](const std::vector<std::int64_t>& chosen) {
    target.run(std::array{devices.operators().describe(
        "sgd", {{"Gradients", "slope"}, {"Weights", "table"}, {"rows", chosen}, {"rate", 1}})});
  };
  step({2, 0});
  CHECK_THROWS("'rows' has 3, and 'Weights' only 3 rows", step({0, 3}));
  CHECK_THROWS("'rows' has 1 twice", step({1, 1}));
  CHECK_THROWS("must be float32[1, 2]", step({1}));
  BOOST_TEST(values_of<float>(target.read("table")) == (std::vector<float>{-29, -38, 3, 4, -5, -14}));
}

BOOST_AUTO_TEST_CASE(sums_of_squares) {
  for (const std::string type : {"float32", "float64"}) {
    for (const auto& [block, offset] :
         {std::pair{1024, 0}, {1024, 3000}, {64, 4}, {5, 2}, {1, 0}, {1 << 30, 7}}) {
      for (const std::int64_t length : {0, 1, 19, 115, 116, 127, 2500}) {
        add("cast", {{"X", give_tame({length})}, {"Out", "a"}, {"to", type}});
        add("scale", {{"X", "a"}, {"Out", "b"}, {"factor", 0.37}});
        add("square_sums", {{"Gradients", {"a", "b"}},
                            {"Out", "out"},
                            {"block", block},
                            {"offset", offset},
                            {"divisor", 3}});
        add("square_sums", {{"Gradients", "a"}, {"Out", "of_one"}, {"block", block}, {"offset", offset}});
        check();
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(the_layers_and_their_gradients) {
  for (const std::int64_t samples : {0, 1, 300}) {
    std::vector<std::int64_t> classes(samples);
    std::ranges::generate(classes, [&] { return random() % 7; });
    const std::string labels = give(std::move(classes));
    const std::vector inputs{give_tame({samples, 13}), give_tame({samples, 1}), give_tame({samples, 0})};
    const std::vector weights{give_tame({7, 13}), give_tame({7, 1}), give_tame({7, 0})};
    add("fc", {{"X", inputs}, {"W", weights}, {"b", give_tame({7})}, {"Y", "y"}});
    for (const std::string type : {"relu", "tanh", "sigmoid"}) {
      add(type, {{"X", "y"}, {"Out", type}});
      add(type + "_grad", {{"Out", type}, {"dOut", "y"}, {"dX", "d" + type}});
    }
    add("softmax_cross_entropy", {{"X", "y"}, {"Label", labels}, {"Loss", "entropy"}, {"Slope", "slope"}});
    add("mean_squared_error", {{"X", "y"}, {"Label", labels}, {"Loss", "error"}, {"Slope", "error slope"}});
    add("mean_squared_error", {{"X", "y"}, {"Label", "tanh"}, {"Loss", "distance"}});
    add("loss_grad", {{"Slope", "slope"}, {"dLoss", give_tame({samples})}, {"dX", "dy"}, {"factor", -1}});
    add("fc_grad", {{"X", inputs},
                    {"W", weights},
                    {"dY", "dy"},
                    {"dX", {"dx0", "dx1", "dx2"}},
                    {"dW", {"dw0", "dw1", "dw2"}},
                    {"db", "db"}});
    check(2e-4F);
  }
  target.write("scores", array::zeros({element_type::float32, {2, 3}}));
  target.write("labels", std::vector<std::int64_t>{1, 3});
  CHECK_THROWS("of sample 1 is not one of 3 classes",
               target.run(std::array{devices.operators().describe(
                   "softmax_cross_entropy", {{"X", "scores"}, {"Label", "labels"}, {"Loss", "loss"}})}));
}

BOOST_AUTO_TEST_CASE(host_memory_goes_there_and_back) {
  std::vector<std::int32_t> values(3'000'001);  // More than the staging buffers hold.
  std::iota(values.begin(), values.end(), 0);
  std::vector<std::int32_t> sums(values.size());
  target.write("x", values);
  target.allocate("zeros", array_view{values}.spec());
  add("reduce", {{"X", {"x", "zeros", "in"}}, {"Out", "out"}});
  target.run(program, std::vector<binding>{{"in", values}, {"out", sums}});
  BOOST_TEST(same_bits(target.read("x"), values));
  std::ranges::transform(values, values.begin(), [](std::int32_t value) { return 2 * value; });
  BOOST_TEST(same_bits(sums, values));
  CHECK_THROWS("out of memory", target.allocate("huge", {element_type::uint8, {1LL << 50}}));
  target.release("x");
  BOOST_TEST(target.sync() == array_view{values}.size_bytes());
}

// grid_test does this for the host, which has not the memory.
BOOST_AUTO_TEST_CASE(positions_beyond_32_bits,
                     *boost::unit_test::precondition([](boost::unit_test::test_unit_id) {
                       return target_is_real_gpu();
                     })) {
  constexpr std::int64_t size = (std::int64_t{1} << 32) + 11;
  const array values = carrier.allocate(carrier.place_named("gpu"), {element_type::float16, {size}});
  carrier.zero(values.writable());
  carrier.copy(std::array{float16::from(INFINITY)}, values.part(size - 2, 1).writable());
  BOOST_TEST(carrier.find_non_finite(values).value().first == size - 2);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
