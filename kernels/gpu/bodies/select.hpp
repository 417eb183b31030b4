#pragma once

// Which body serves a launch. CUDA and the grid on the host both go through here.

#include <troupe/kernels/gpu/bodies/elementwise.hpp>
#include <troupe/kernels/gpu/bodies/layers.hpp>
#include <troupe/kernels/gpu/bodies/squares.hpp>
#include <troupe/kernels/gpu/bodies/update.hpp>

namespace troupe::gpu {

/// `std::visit(body_selector{run}, work)` calls `run(body)`. A body is to be called with each block below
/// `body.blocks()` and each thread below `block_threads`.
template <class Run>
struct body_selector {
  Run run;

  template <update_rule... Rules>
  void select_rule(const update_launch& given) const {
    const bool narrow = given.type == element_type::float32;
    const auto consider = [&]<update_rule Rule>() {
      if (given.rule == Rule) {
        narrow ? run(update_body<Rule, float>{given}) : run(update_body<Rule, double>{given});
      }
    };
    (consider.template operator()<Rules>(), ...);
  }

  void operator()(const update_launch& given) const {
    using enum update_rule;
    select_rule<sgd, momentum, nesterov, adagrad, adadelta, rmsprop, adam, adamw>(given);
  }

  void operator()(const reduce_launch& given) const {
    visit(given.type, [&]<class T>(T) {
      given.widens ? run(reduce_body<T, widened<T>>{given}) : run(reduce_body<T, T>{given});
    });
  }

  void operator()(const cast_launch& given) const {
    if (given.from == element_type::float32) {
      visit(given.to, [&]<class To>(To) { run(cast_body<To, float>{{given}}); });
    } else if (given.to == element_type::float32) {
      visit(given.from, [&]<class From>(From) { run(cast_body<float, From>{{given}}); });
    } else {
      run(any_cast_body{given});
    }
  }

  template <template <class> class Body, class Launch>
  void select_float(const Launch& given) const {
    visit(given.type, [&]<class T>(T) {
      if constexpr (is_float(element_type_of<T>)) {
        run(Body<T>{{given}});
      }
    });
  }

  void operator()(const scale_launch& given) const { select_float<scale_body>(given); }
  void operator()(const find_non_finite_launch& given) const { select_float<find_non_finite_body>(given); }

  void operator()(const fill_launch& given) const {
    switch (given.element_bytes) {
        // clang-format off
      case 1: return run(fill_body<std::uint8_t>{{given}});
      case 2: return run(fill_body<std::uint16_t>{{given}});
      case 4: return run(fill_body<std::uint32_t>{{given}});
      default: return run(fill_body<std::uint64_t>{{given}});
        // clang-format on
    }
  }

  void operator()(const square_lanes_launch& given) const {
    given.type == element_type::float32 ? run(square_lanes_body<float>{given})
                                        : run(square_lanes_body<double>{given});
  }

  void operator()(const fold_lanes_launch& given) const { run(fold_lanes_body{given}); }
  void operator()(const activation_launch& given) const { run(layer_activation_body{{given}}); }
  void operator()(const matrix_launch& given) const { run(layer_matrix_body{{given}}); }
  void operator()(const loss_launch& given) const { run(layer_loss_body{{given}}); }
};

}  // namespace troupe::gpu
