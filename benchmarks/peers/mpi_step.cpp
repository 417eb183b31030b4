// MPI's allreduce of 16 Mi gradients, and then Troupe's Adam kernel: mpirun -n 2 bench_mpi_step

#include <troupe/kernels/cpu/cpu_backend.hpp>
#include <troupe/kernels/programs/workspace.hpp>

#include "../timing.hpp"

#include <mpi.h>

#include <cmath>

int main() {
  constexpr int size = 16 << 20;
  constexpr int repeats = 15;
  int rank = 0;
  int ranks = 0;
  MPI_Init(nullptr, nullptr);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  troupe::device_context device{"CPU", troupe::make_cpu_backend(1), troupe::operator_registry::built_in()};
  troupe::workspace variables{device};
  const troupe::array gradient = troupe::array::allocate({troupe::element_type::float32, {size}});
  const std::span values = gradient.writable().values<float>();
  variables.bind("g", gradient);
  for (const char* name : {"w", "m", "v"}) {
    variables.allocate(name, gradient.spec());
  }
  int step = 0;
  const auto fill = [&] {
    std::ranges::fill(values, static_cast<float>(rank + 1));
    MPI_Barrier(MPI_COMM_WORLD);
  };
  bench::print_figure("step", bench::median_microseconds(repeats, fill, [&] {
                        MPI_Allreduce(MPI_IN_PLACE, values.data(), size, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
                        variables.run(device.operators.describe("adam", {{"Gradients", "g"},
                                                                         {"Weights", "w"},
                                                                         {"Mean", "m"},
                                                                         {"MeanSquare", "v"},
                                                                         {"rate", 0.001},
                                                                         {"divisor", ranks},
                                                                         {"step", ++step}}));
                      }));
  bench::check_result(std::abs(variables.read("w").values<float>().back() + (0.001 * step)) < 1e-5);
  MPI_Finalize();
}
