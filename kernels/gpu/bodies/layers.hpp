#pragma once

// All of the layers but their matrix products. A thread has one element, column or sample.

#include <troupe/kernels/gpu/launch.hpp>

namespace troupe::gpu {

/// A base for a body whose thread i calls `work(i)`, for each i below `count()`.
template <class Body, class Launch>
struct counting {  // NOLINT(bugprone-crtp-constructor-accessibility): an aggregate.
  Launch given;

  [[nodiscard]] std::int64_t blocks() const {
    return ((static_cast<const Body&>(*this).count() - 1) / block_threads) + 1;
  }

  TROUPE_HOST_DEVICE void operator()(std::int64_t group, int thread) const {
    const Body& body = static_cast<const Body&>(*this);
    if (const std::int64_t i = (group * block_threads) + thread; i < body.count()) {
      body.work(i);
    }
  }
};

struct layer_activation_body : counting<layer_activation_body, activation_launch> {
  [[nodiscard]] TROUPE_HOST_DEVICE std::int64_t count() const { return given.count; }

  TROUPE_HOST_DEVICE void work(std::int64_t i) const {
    given.target[i] = given.upstream == nullptr
                          ? activate(given.kind, given.source[i])
                          : activation_gradient(given.kind, given.source[i], given.upstream[i]);
  }
};

struct layer_matrix_body : counting<layer_matrix_body, matrix_launch> {
  using task = matrix_launch::task;

  [[nodiscard]] TROUPE_HOST_DEVICE std::int64_t count() const {
    return given.what == task::sum_columns ? given.columns : given.rows * given.columns;
  }

  TROUPE_HOST_DEVICE void work(std::int64_t i) const {
    if (given.what == task::repeat_row) {
      given.target[i] = given.vector[i % given.columns];
    } else if (given.what == task::scale_rows) {
      given.target[i] = given.source[i] * (given.vector[i / given.columns] * given.factor);
    } else {
      float total = 0;
      for (std::int64_t row = 0; row < given.rows; ++row) {
        total += given.source[(row * given.columns) + i];
      }
      given.target[i] = total;
    }
  }
};

struct layer_loss_body : counting<layer_loss_body, loss_launch> {
  [[nodiscard]] TROUPE_HOST_DEVICE std::int64_t count() const { return given.batch.samples; }

  TROUPE_HOST_DEVICE void work(std::int64_t sample) const {
    if (!given.batch.evaluate(sample)) {
      *given.bad_sample = sample;
    }
  }
};

}  // namespace troupe::gpu
