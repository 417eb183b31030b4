// Troupe's collectives: troupe run -n N -- bench_collectives ordinary|allocated|star OPERATION BYTES...

#include <troupe/actors/collectives/group.hpp>

#include "collective_timing.hpp"

namespace {

class troupe_contender final : public bench::contender {
public:
  explicit troupe_contender(const std::string& mode)
      : node_{troupe::node::join(
            {.topology = mode == "star" ? troupe::topology::star : troupe::topology::peers})},
        allocated_{mode == "allocated"} {}

  [[nodiscard]] int rank() const override { return world_.rank(); }
  [[nodiscard]] int size() const override { return world_.size(); }
  void barrier() override { world_.barrier(); }
  void allreduce(std::span<float> values) override { world_.allreduce(values); }
  void broadcast(std::span<float> values) override { world_.broadcast(values, 0); }
  void allgather(std::span<float> values) override { world_.allgather(values); }

  void reduce_scatter(std::span<const float> input, std::span<float> output) override {
    world_.reduce_scatter(input, output.first(output.size() / size()));
  }

  void all_to_all(std::span<const float> input, std::span<float> output) override {
    world_.all_to_all(input, output);
  }

  std::span<float> allocate(std::size_t count) override {
    if (!allocated_) {
      return contender::allocate(count);
    }
    shared_ = world_.allocate({troupe::element_type::float32, {static_cast<std::int64_t>(count)}});
    return shared_.writable().values<float>();
  }

private:
  troupe::node node_;
  troupe::group world_{node_};
  bool allocated_;
  troupe::array shared_;
};

}  // namespace

int main(int argc, char** argv) {
  troupe_contender library{argv[1]};
  bench::time_collectives(library, {argv + 2, argv + argc});
}
