// MPI's collectives: mpirun -n N bench_mpi OPERATION BYTES...

#include "../collective_timing.hpp"

#include <mpi.h>

namespace {

class mpi_contender final : public bench::contender {
public:
  mpi_contender() {
    MPI_Init(nullptr, nullptr);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  ~mpi_contender() override { MPI_Finalize(); }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  void barrier() override { MPI_Barrier(MPI_COMM_WORLD); }

  void allreduce(std::span<float> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  }

  void broadcast(std::span<float> values) override {
    MPI_Bcast(values.data(), static_cast<int>(values.size()), MPI_FLOAT, 0, MPI_COMM_WORLD);
  }

  void allgather(std::span<float> values) override {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, values.data(), static_cast<int>(values.size()) / size_,
                  MPI_FLOAT, MPI_COMM_WORLD);
  }

  void reduce_scatter(std::span<const float> input, std::span<float> output) override {
    MPI_Reduce_scatter_block(input.data(), output.data(), static_cast<int>(input.size()) / size_, MPI_FLOAT,
                             MPI_SUM, MPI_COMM_WORLD);
  }

  void all_to_all(std::span<const float> input, std::span<float> output) override {
    const int part = static_cast<int>(input.size()) / size_;
    MPI_Alltoall(input.data(), part, MPI_FLOAT, output.data(), part, MPI_FLOAT, MPI_COMM_WORLD);
  }

private:
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  mpi_contender library;
  bench::time_collectives(library, {argv + 1, argv + argc});
}
