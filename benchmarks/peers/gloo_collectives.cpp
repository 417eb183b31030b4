// Gloo's collectives, with no PyTorch around them: bench_gloo EMPTY_FOLDER RANK SIZE OPERATION BYTES...

#include "../collective_timing.hpp"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstdlib>

namespace {

class gloo_contender final : public bench::contender {
public:
  gloo_contender(const std::string& folder, int own_rank, int ranks)
      : context_{std::make_shared<gloo::rendezvous::Context>(own_rank, ranks)} {
    const char* chosen = std::getenv("GLOO_SOCKET_IFNAME");  // NOLINT(concurrency-mt-unsafe)
    gloo::transport::tcp::attr network;
    network.iface = chosen != nullptr ? chosen : "lo";
    auto device = gloo::transport::tcp::CreateDevice(network);
    gloo::rendezvous::FileStore store{folder};
    context_->connectFullMesh(store, device);
  }

  [[nodiscard]] int rank() const override { return context_->rank; }
  [[nodiscard]] int size() const override { return context_->size; }

  void barrier() override {
    gloo::BarrierOptions options{context_};
    gloo::barrier(options);
  }

  void allreduce(std::span<float> values) override {
    gloo::AllreduceOptions options{context_};
    options.setOutput(values.data(), values.size());
    options.setReduceFunction(
        static_cast<void (*)(void*, const void*, const void*, std::size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  }

  void broadcast(std::span<float> values) override {
    gloo::BroadcastOptions options{context_};
    options.setOutput(values.data(), values.size());
    options.setRoot(0);
    gloo::broadcast(options);
  }

  void allgather(std::span<float> values) override {
    gloo::AllgatherOptions options{context_};
    options.setOutput(values.data(), values.size());
    gloo::allgather(options);
  }

private:
  std::shared_ptr<gloo::rendezvous::Context> context_;
};

}  // namespace

int main(int argc, char** argv) {
  gloo_contender library{argv[1], std::stoi(argv[2]), std::stoi(argv[3])};
  bench::time_collectives(library, {argv + 4, argv + argc});
}
