// The C++ rank of a job whose other rank is Python's. Each calls an actor of the other's.

#include <troupe/runtime/directory.hpp>
#include <troupe/runtime/latest.hpp>

#include <tests/command/interop.pb.h>

#include <iostream>
#include <numeric>

namespace {

using troupe::message;
using troupe::test::Goodbye;
using troupe::test::Meeting;
using troupe::test::Scale;
using troupe::test::Total;

using summing_actor =
    troupe::actor<troupe::takes<Scale, Total>, troupe::takes<Meeting, Total>, troupe::takes<Goodbye>>;

message<Scale> scale(float factor, std::vector<float> values) {
  message<Scale> request{{}, {std::move(values)}};
  request.body.set_factor(factor);
  return request;
}

class summer {
public:
  using interface = summing_actor;

  explicit summer(troupe::actor_context& self) : self_{self} {}

  interface::behavior_type make_behavior() {
    return {[](const message<Scale>& in) {
              const auto values = in.arrays.at(0).values<float>();
              message<Total> total{{}, in.arrays};
              total.body.set_value(in.body.factor() * std::reduce(values.begin(), values.end()));
              return total;
            },
            [this](const message<Meeting>& in) {
              const auto other = troupe::handle_at<summing_actor>(self_, in.body.other());
              return reply_with(self_, call_async(self_, other, scale(10, {1, 2})));
            },
            [this](const message<Goodbye>& /*in*/) { self_.quit(); }};
  }

private:
  troupe::actor_context& self_;
};

void take_part() {
  troupe::node home = troupe::node::join();
  const summing_actor own = troupe::spawn<summer>(home);
  give_name(home, own, "cpp");

  const auto other = troupe::find<summing_actor>(home, "python");
  const message<Total> total = call(home, other, scale(2, {1, 2, 3}));
  std::cout << "total " << total.body.value() << " of " << to_string(total.arrays.at(0).spec()) << '\n';
  std::cout << call_async(home, other, scale(0, {1})).get_result().failure().what() << '\n';
  std::cout << call_async(home, other, message<Meeting>{}).get_result().failure().what() << '\n';
  call(home, other, message<Goodbye>{});
  std::cout << "published " << troupe::subscriber<Total>{home, "totals"}.next().body.value() << '\n';
  home.barrier();
  await_end(home, own);
}

}  // namespace

int main() {
  try {
    take_part();
    return 0;
  } catch (const std::exception& thrown) {
    std::cerr << thrown.what() << '\n';
    return 3;
  }
}
