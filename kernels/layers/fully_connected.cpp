#include <troupe/kernels/backward.hpp>
#include <troupe/kernels/device_backend.hpp>
#include <troupe/kernels/gpu/arithmetic.hpp>
#include <troupe/kernels/layers.hpp>
#include <troupe/kernels/operators/built_in.hpp>
#include <troupe/messages/threads/blocked_signals.hpp>

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>

namespace troupe {
namespace {

/// A row-major matrix, or its transpose.
struct factor {
  const array_view& matrix;
  bool transposed = false;

  [[nodiscard]] const float* data() const { return floats_of(matrix); }
  [[nodiscard]] std::int64_t stride() const { return matrix.shape()[1]; }
  [[nodiscard]] std::int64_t columns() const { return matrix.shape()[transposed ? 0 : 1]; }
  [[nodiscard]] char code() const { return transposed ? 'T' : 'N'; }
};

/// What the layer is made of, on one type of device.
struct matrix_arithmetic {
  /// product = left * right + keep * product, where `keep` is 0 or 1.
  void (*multiply)(factor left, factor right, float keep, const array_view& product, device_backend& device);
  void (*repeat_row)(const array_view& row, const array_view& matrix, device_backend& device);
  void (*sum_columns)(const array_view& matrix, const array_view& sums, device_backend& device);
};

/// oneDNN's own threads would sum in an order that depends on their number. So it runs on one thread, and
/// large products are cut into bands of rows by their shape alone.
void multiply_on_cpu(factor left, factor right, float keep, const array_view& product,
                     device_backend& device) {
  const std::span output = product.values<float>();
  const std::int64_t depth = left.columns();
  if (output.empty() || depth == 0) {
    std::ranges::fill(output.first(keep == 0 ? output.size() : 0), 0.0F);
    return;
  }
  const std::int64_t columns = product.shape()[1];
  constexpr std::int64_t band_multiplications = std::int64_t{1} << 26;
  const std::int64_t band = std::max<std::int64_t>(256, band_multiplications / (columns * depth));
  device.for_each_part(product.shape()[0], band, [&](std::int64_t first, std::int64_t rows) {
    // Up to 3.11.1 oneDNN points the stack at a heap buffer, below which a handler would overwrite the heap.
    const blocked_signals held_back;
    const int threads = omp_get_max_threads();
    omp_set_num_threads(1);
    const dnnl_status_t status =
        dnnl_sgemm(left.code(), right.code(), rows, columns, depth, 1,
                   left.data() + (left.transposed ? first : first * left.stride()), left.stride(),
                   right.data(), right.stride(), keep, &output[first * columns], columns);
    omp_set_num_threads(threads);
    if (status != dnnl_success) {
      fail(errc::system, "oneDNN's matrix product failed with status {}", static_cast<int>(status));
    }
  });
}

void repeat_row_on_cpu(const array_view& row, const array_view& matrix, device_backend& /*device*/) {
  const std::span output = matrix.values<float>();
  for (std::int64_t first = 0; first < matrix.size(); first += row.size()) {
    std::ranges::copy(row.values<const float>(), &output[first]);
  }
}

void sum_columns_on_cpu(const array_view& matrix, const array_view& sums, device_backend& /*device*/) {
  const std::span totals = sums.values<float>();
  const std::span rows = matrix.values<const float>();
  std::ranges::fill(totals, 0.0F);
  for (std::size_t first = 0; !totals.empty() && first < rows.size(); first += totals.size()) {
    std::ranges::transform(totals, rows.subspan(first, totals.size()), totals.begin(), std::plus{});
  }
}

/// cuBLAS is column-major, so it is asked for the transpose: right' * left'.
void multiply_on_gpu(factor left, factor right, float keep, const array_view& product,
                     device_backend& device) {
  if (product.size() > 0 && left.columns() > 0) {
    gpu::backend::of(device).multiply({right.transposed, left.transposed, product.shape()[1],
                                       product.shape()[0], left.columns(), right.data(), right.stride(),
                                       left.data(), left.stride(), keep, writable_floats_of(product)});
  } else if (keep == 0) {
    gpu::fill(gpu::backend::of(device), product, 0);
  }
}

void repeat_row_on_gpu(const array_view& row, const array_view& matrix, device_backend& device) {
  if (matrix.size() > 0) {
    gpu::backend::of(device).run(gpu::matrix_launch{gpu::matrix_launch::task::repeat_row, nullptr,
                                                    floats_of(row), writable_floats_of(matrix),
                                                    matrix.shape()[0], row.size()});
  }
}

void sum_columns_on_gpu(const array_view& matrix, const array_view& sums, device_backend& device) {
  if (sums.size() > 0) {
    gpu::backend::of(device).run(gpu::matrix_launch{gpu::matrix_launch::task::sum_columns, floats_of(matrix),
                                                    nullptr, writable_floats_of(sums), matrix.shape()[0],
                                                    sums.size()});
  }
}

constexpr matrix_arithmetic on_cpu{multiply_on_cpu, repeat_row_on_cpu, sum_columns_on_cpu};
constexpr matrix_arithmetic on_gpu{multiply_on_gpu, repeat_row_on_gpu, sum_columns_on_gpu};

/// Checks X and W, and returns the spec of Y.
array_spec infer_product(const operands<array_spec>& specs) {
  const auto inputs = specs.inputs("X");
  const auto weights = specs.inputs("W");
  if (inputs.size() != weights.size()) {
    refuse("'X' has {} variables and 'W' has {}, but they go in pairs", inputs.size(), weights.size());
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    expect_matrix("X", inputs[i]);
    expect_matrix("W", weights[i]);
    expect_spec("X", inputs[i], {element_type::float32, {inputs[0].shape[0], inputs[i].shape[1]}});
    expect_spec("W", weights[i], {element_type::float32, {weights[0].shape[0], inputs[i].shape[1]}});
  }
  return {element_type::float32, {inputs[0].shape[0], weights[0].shape[0]}};
}

void infer_forward(operands<array_spec>& specs) {
  specs.output("Y") = infer_product(specs);
  expect_spec("b", specs.input("b"), {element_type::float32, {specs.output("Y").shape[1]}});
}

template <const matrix_arithmetic& Arithmetic>
void run_forward(operands<array_view>& views, device_backend& device) {
  Arithmetic.repeat_row(views.input("b"), views.output("Y"), device);
  const auto inputs = views.inputs("X");
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Arithmetic.multiply({inputs[i]}, {views.inputs("W")[i], true}, 1, views.output("Y"), device);
  }
}

void infer_backward(operands<array_spec>& specs) {
  expect_spec("dY", specs.input("dY"), infer_product(specs));
  const auto like = [&](std::string_view gradient, std::string_view slot) {
    if (!specs.outputs(gradient).empty()) {
      if (specs.outputs(gradient).size() != specs.inputs(slot).size()) {
        refuse("'{}' needs one variable for each in '{}'", gradient, slot);
      }
      std::ranges::copy(specs.inputs(slot), specs.outputs(gradient).begin());
    }
  };
  like("dX", "X");
  like("dW", "W");
  specs.output("db") = {element_type::float32, {specs.input("dY").shape[1]}};
}

template <const matrix_arithmetic& Arithmetic>
void run_backward(operands<array_view>& views, device_backend& device) {
  const array_view& upstream = views.input("dY");
  for (std::size_t i = 0; i < views.outputs("dX").size(); ++i) {
    Arithmetic.multiply({upstream}, {views.inputs("W")[i]}, 0, views.outputs("dX")[i], device);
  }
  for (std::size_t i = 0; i < views.outputs("dW").size(); ++i) {
    Arithmetic.multiply({upstream, true}, {views.inputs("X")[i]}, 0, views.outputs("dW")[i], device);
  }
  Arithmetic.sum_columns(upstream, views.output("db"), device);
}

void derive(derivation& pass) {
  pass.add("fc_grad", {{"X", pass.forward().inputs("X")},
                       {"W", pass.forward().inputs("W")},
                       {"dY", pass.output_gradient("Y")},
                       {"dX", pass.input_gradients("X")},
                       {"dW", pass.input_gradients("W")},
                       {"db", pass.input_gradients("b")}});
}

void add_fully_connected(operator_registry& registry) {
  registry.add({.schema = schema_builder{"fc", "A fully connected layer over one input or several."}
                              .input("X", "float32 [samples, in].", {.list = true})
                              .input("W", "float32 [out, in], one for each X.", {.list = true})
                              .input("b", "float32 [out].")
                              .output("Y", "b plus the sum of each X times the transpose of its W."),
                .infer = infer_forward,
                .kernels = {{"CPU", run_forward<on_cpu>}, {"GPU", run_forward<on_gpu>}},
                .gradient = derive});
  registry.add({.schema = schema_builder{"fc_grad", "The gradient of fc."}
                              .input("X", "As given to fc.", {.list = true})
                              .input("W", "As given to fc.", {.list = true})
                              .input("dY", "The gradient of Y.")
                              .output("dX", "The gradient of each X.", {.list = true, .optional = true})
                              .output("dW", "The gradient of each W.", {.list = true, .optional = true})
                              .output("db", "The gradient of b.", {.optional = true}),
                .infer = infer_backward,
                .kernels = {{"CPU", run_backward<on_cpu>}, {"GPU", run_backward<on_gpu>}}});
}

}  // namespace

void add_layers(operator_registry& registry) {
  add_fully_connected(registry);
  add_activations(registry);
  add_losses(registry);
}

}  // namespace troupe
