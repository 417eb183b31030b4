#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/layers.hpp>
#include <troupe/kernels/programs/workspace.hpp>

#include <pthread.h>
#include <tests/support/checks.hpp>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <numeric>
#include <random>
#include <thread>

namespace troupe::test {
namespace {

using floats = std::vector<float>;

struct bench {
  explicit bench(int threads = 1) : device{"CPU", make_cpu_backend(threads), operator_registry::built_in()} {
    add_layers(device.operators);
  }

  void run(std::string_view type, const std::vector<argument>& arguments) {
    variables.run(device.operators.describe(type, arguments));
  }
  void plan(std::string_view type, const std::vector<argument>& arguments) {
    forward.push_back(device.operators.describe(type, arguments));
  }

  void give(const std::string& name, const array& value) {
    variables.write(name, value);
    given[name] = value.spec();
  }

  void give_random(const std::string& name, const extents& shape) {
    const array made = array::allocate({element_type::float32, shape});
    std::ranges::generate(made.writable().values<float>(),
                          [this] { return std::normal_distribution<float>{0, 0.7F}(random); });
    give(name, made);
  }

  floats read(const std::string& name) { return values_of<float>(variables.read(name)); }

  void run_all(const std::vector<operator_descriptor>& operators) {
    for (const operator_descriptor& descriptor : operators) {
      variables.run(descriptor);
    }
  }

  double loss() {
    run_all(forward);
    const floats each = read("loss");
    return std::accumulate(each.begin(), each.end(), 0.0);
  }

  void check_gradients(const std::vector<std::string>& parameters) {
    const std::vector<operator_descriptor> backward =
        derive_backward(device.operators, forward, given, "loss", parameters);
    loss();
    run_all(backward);
    for (const std::string& name : parameters) {
      const array value = variables.read(name);
      const floats gradient = read(gradient_name(name));
      for (std::size_t i = 0; i < gradient.size(); ++i) {
        float& element = value.writable().values<float>()[i];
        const auto loss_at = [&, start = element](float shift) {
          element = start + shift;
          variables.write(name, value);
          return loss();
        };
        constexpr float shift = 0x1p-9F;
        const double slope = (loss_at(shift) - loss_at(-shift)) / (2 * shift);
        loss_at(0);
        BOOST_TEST(std::abs(gradient[i] - slope) < 2e-3,
                   name << "[" << i << "]: " << gradient[i] << " against " << slope);
      }
    }
  }

  device_context device;
  workspace variables{device};
  std::map<std::string, array_spec> given;
  std::vector<operator_descriptor> forward;
  std::mt19937 random{5};
};

BOOST_FIXTURE_TEST_SUITE(operators_test, bench)

BOOST_AUTO_TEST_CASE(layers_compute_what_they_say) {
  give("x", array{floats{1, 2}}.reshaped({1, 2}));
  give("w", array{floats{1, 10, -100, 0}}.reshaped({2, 2}));
  give("b", floats{0.5, 0.25});
  give("label", std::vector<std::int64_t>{1});
  run("fc", {{"X", {"x", "x"}}, {"W", {"w", "w"}}, {"b", "b"}, {"Y", "y"}});
  BOOST_TEST(read("y") == (floats{42.5, -199.75}));
  run("softmax_cross_entropy", {{"X", "y"}, {"Label", "label"}, {"Loss", "loss"}});
  BOOST_TEST(read("loss") == floats{242.25});  // A naive softmax would give infinity.
  run("mean_squared_error", {{"X", "x"}, {"Label", "label"}, {"Loss", "loss"}});
  BOOST_TEST(read("loss") == floats{1});
  run("relu", {{"X", "y"}, {"Out", "y"}});
  BOOST_TEST(read("y") == (floats{42.5, 0}));
  give("label", std::vector<std::int64_t>{2});
  CHECK_THROWS("label 2 of sample 0",
               run("softmax_cross_entropy", {{"X", "y"}, {"Label", "label"}, {"Loss", "loss"}}));
  CHECK_THROWS("operator add_two: 'Y' is float32[2], but must be float32[1, 2]",
               run("add_two", {{"X", "x"}, {"Y", "b"}, {"Out", "z"}}));
}

BOOST_AUTO_TEST_CASE(a_shared_variable_is_copied_only_if_it_is_written_while_it_is_held) {
  give("g", floats{1, 1});
  const auto descend = [this](const std::string& weights) {
    return device.operators.describe("sgd", {{"Gradients", "g"}, {"Weights", weights}, {"rate", 1.0}});
  };
  workspace::series uses{descend("w")};
  const std::array<std::string_view, 2> names{"g", "w"};
  const std::vector<std::function<void()>> writes{
      [&] { variables.run(descend("w")); }, [&] { variables.run(uses, names); },
      [&] { variables.run(uses, names); },  // Only a later use has the series kernel.
      [&] {
        variables.bind_part("part", "w", 0, 2);
        variables.run(descend("part"));
        variables.unbind();
      },
      [&] { give("w", floats{4, 6}); }};
  for (const auto& write : writes) {
    give("w", floats{5, 7});
    const array held = variables.share("w");
    BOOST_TEST(variables.share("w").bytes().data() == held.bytes().data());
    write();
    BOOST_TEST(values_of<float>(held) == (floats{5, 7}));
    BOOST_TEST(read("w") == (floats{4, 6}));
  }
  const std::byte* const before = variables.share("w").bytes().data();
  variables.run(descend("w"));
  BOOST_TEST(variables.share("w").bytes().data() == before);
  BOOST_TEST(device.bytes_in_use->load() == 16);
}

BOOST_AUTO_TEST_CASE(the_cpu_adopts_only_memory_that_it_may_write) {
  const array own = floats{1, 2};
  variables.adopt("own", own);
  BOOST_TEST(variables.share("own").bytes().data() == own.bytes().data());
  const array frozen = array::adopt(array_view{own}.as_read_only(), nullptr);
  variables.adopt("frozen", frozen);
  BOOST_TEST(variables.share("frozen").bytes().data() != frozen.bytes().data());
  BOOST_TEST(read("frozen") == (floats{1, 2}));
}

BOOST_AUTO_TEST_CASE(a_classifiers_gradients_agree_with_finite_differences) {
  give_random("x", {5, 4});
  give_random("w1", {6, 4});
  give_random("b1", {6});
  give_random("w2", {3, 6});
  give_random("skip", {3, 4});
  give_random("b2", {3});
  give("labels", std::vector<std::int64_t>{0, 2, 1, 1, 2});
  plan("fc", {{"X", "x"}, {"W", "w1"}, {"b", "b1"}, {"Y", "z"}});
  plan("relu", {{"X", "z"}, {"Out", "h"}});
  plan("fc", {{"X", {"h", "x"}}, {"W", {"w2", "skip"}}, {"b", "b2"}, {"Y", "scores"}});
  plan("softmax_cross_entropy", {{"X", "scores"}, {"Label", "labels"}, {"Loss", "loss"}});
  check_gradients({"w1", "b1", "w2", "skip", "b2"});
}

BOOST_AUTO_TEST_CASE(so_do_those_of_shared_variables_and_every_other_operator) {
  give_random("x", {3, 4});
  give_random("w", {4, 4});
  give_random("b", {4});
  give_random("target", {3, 4});
  plan("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "z1"}});
  plan("tanh", {{"X", "z1"}, {"Out", "h1"}});
  plan("fc", {{"X", "h1"}, {"W", "w"}, {"b", "b"}, {"Y", "z2"}});
  plan("sigmoid", {{"X", "z2"}, {"Out", "h2"}});
  plan("add_two", {{"X", "h2"}, {"Y", "h2"}, {"Out", "twice"}});
  plan("cast", {{"X", "twice"}, {"Out", "wide"}, {"to", "float64"}});
  plan("scale", {{"X", "wide"}, {"Out", "scaled"}, {"factor", -1.5}});
  plan("cast", {{"X", "scaled"}, {"Out", "narrow"}, {"to", "float32"}});
  plan("reduce", {{"X", {"narrow", "h1", "x"}}, {"Out", "mean"}, {"op", "average"}});
  plan("mean_squared_error", {{"X", "mean"}, {"Label", "target"}, {"Loss", "loss"}});
  check_gradients({"x", "w", "b", "target"});
}

BOOST_FIXTURE_TEST_CASE(two_stages_give_the_gradients_of_the_whole_to_the_bit, bench) {
  give_random("x", {3, 4});
  give_random("w", {4, 4});
  give_random("b", {4});
  give_random("target", {3, 4});
  plan("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "z"}});
  plan("tanh", {{"X", "z"}, {"Out", "h"}});
  std::vector<operator_descriptor> first = forward;
  plan("mean_squared_error", {{"X", "h"}, {"Label", "target"}, {"Loss", "loss"}});
  check_gradients({"w", "x"});
  loss();
  const floats of_w = read("w@GRAD");
  const floats of_x = read("x@GRAD");

  give("arrived", variables.read("h@GRAD"));
  for (const char* incoming : {"arrived", "h@GRAD"}) {
    variables.write("w@GRAD", floats{});
    variables.write("x@GRAD", floats{});
    run_all(derive_backward(device.operators, first, given, "h", {"w", "x"}, incoming));
    BOOST_TEST(read("w@GRAD") == of_w);
    BOOST_TEST(read("x@GRAD") == of_x);
  }
  CHECK_THROWS("the incoming gradient 'b' is float32[4], but 'h' is float32[3, 4]",
               derive_backward(device.operators, first, given, "h", {"w"}, "b"));
}

BOOST_AUTO_TEST_CASE(an_operator_without_a_gradient_is_named) {
  give_random("w", {2});
  plan("reduce", {{"X", {"w", "w"}}, {"Out", "loss"}, {"op", "max"}});
  CHECK_THROWS("operator reduce: only 'sum' and 'average' have a gradient", check_gradients({"w"}));
}

BOOST_AUTO_TEST_CASE(optimizers_follow_pytorch) {
  struct recorded {
    const char* type;
    std::vector<argument> settings;
    floats weights;
  };
  // From torch.optim of PyTorch 2.16, with lr=0.1, weight_decay=0.2 and the three gradients below.
  const std::vector<recorded> cases{
      {"sgd", {}, {0.79117197F, -2.195004F}},
      {"momentum", {}, {0.745992F, -2.616744F}},
      {"momentum", {{"nesterov", true}}, {0.56651914F, -2.7257366F}},
      {"adagrad", {}, {0.88629776F, -2.0776095F}},
      {"adadelta", {}, {0.99952114F, -2.0002155F}},
      {"rmsprop", {}, {-0.051814914F, -2.65044F}},
      {"adam", {}, {0.86032164F, -2.1988192F}},
      {"adamw", {}, {0.83906466F, -2.106318F}},
  };
  for (const auto& [type, settings, expected] : cases) {
    std::vector<argument> arguments = settings;
    for (const auto& slot : device.operators.at(type).schema.outputs()) {
      if (slot.in_place()) {
        give(slot.name(), slot.name() == "Weights" ? floats{1, -2} : floats{0, 0});
        arguments.push_back({slot.name(), slot.name()});
      }
    }
    arguments.insert(arguments.end(),
                     {{"Gradients", "g"}, {"rate", 0.1}, {"weight_decay", 0.2}, {"step", 0}});
    for (int step = 0; floats gradient : {floats{0.5, 3}, floats{-1, 0.25}, floats{2, 0}}) {
      give("g", std::move(gradient));
      arguments.back().value = ++step;
      run(type, arguments);
    }
    BOOST_TEST_CONTEXT(type) {
      // Two units in the last place of the larger weight. A relative bound would not suit one that passes 0.
      const floats reached = read("Weights");
      for (std::size_t i = 0; i < expected.size(); ++i) {
        BOOST_TEST(std::abs(reached.at(i) - expected[i]) < 5e-7F);
      }
    }
  }
}

BOOST_AUTO_TEST_CASE(a_signal_during_a_matrix_product_is_handled_on_the_stack) {
  static const auto stack = reinterpret_cast<std::intptr_t>(__builtin_frame_address(0));
  static std::atomic<int> handled = 0;
  const auto earlier = std::signal(SIGUSR1, [](int /*number*/) {
    const std::intptr_t depth = stack - reinterpret_cast<std::intptr_t>(__builtin_frame_address(0));
    if (depth < 0 || depth > (8 << 20)) {  // The heap is damaged, so Boost could hang while it reports.
      constexpr std::string_view text = "a signal's handler ran on the heap\n";
      std::ignore = write(STDERR_FILENO, text.data(), text.size());
      _exit(1);
    }
    ++handled;
  });
  give_random("x", {250, 784});
  give_random("w", {128, 784});
  give_random("b", {128});
  run("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "undisturbed"}});
  {
    const std::jthread sender{[target = pthread_self()](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        pthread_kill(target, SIGUSR1);
        std::this_thread::sleep_for(std::chrono::microseconds{100});
      }
    }};
    for (handled = 0; handled < 200;) {
      run("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "y"}});
    }
  }
  std::ignore = std::signal(SIGUSR1, earlier);
  BOOST_TEST((read("y") == read("undisturbed")));
}

BOOST_AUTO_TEST_CASE(results_do_not_depend_on_the_number_of_threads) {
  const auto outcome_with = [](int threads) {
    bench on{threads};
    on.give_random("x", {1100, 300});
    on.give_random("w", {700, 300});
    on.give_random("b", {700});
    on.run("fc", {{"X", "x"}, {"W", "w"}, {"b", "b"}, {"Y", "y"}});
    on.run("tanh", {{"X", "y"}, {"Out", "h"}});
    on.run("reduce", {{"X", {"y", "h", "y"}}, {"Out", "sum"}});
    on.run("sgd", {{"Gradients", {"sum", "h"}}, {"Weights", "y"}, {"rate", 0.3}});
    on.run("fc_grad", {{"X", "x"}, {"W", "w"}, {"dY", "y"}, {"dW", "dw"}});
    return on.variables.read("dw");
  };
  BOOST_CHECK(same_bits(outcome_with(1), outcome_with(3)));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
