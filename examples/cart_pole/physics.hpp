#pragma once

// The classic cart and pole: push left or right, 50 times a second, and keep the pole up for 500 steps.

#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

namespace cart_pole {

inline constexpr int max_steps = 500;

/// Plays one episode, pushing right whenever `weights` times the state is positive, and returns how long it
/// lasted.
inline int play(std::span<const float> weights, std::mt19937_64& random) {
  constexpr double gravity = 9.8;
  constexpr double total_mass = 1.1;
  constexpr double pole_mass = 0.1;
  constexpr double half_length = 0.5;
  constexpr double tick = 0.02;

  std::array<double, 4> state{};
  for (double& value : state) {
    value = std::uniform_real_distribution{-0.05, 0.05}(random);
  }
  auto& [position, speed, angle, spin] = state;
  int steps = 0;
  for (; steps < max_steps && std::abs(position) < 2.4 && std::abs(angle) < 0.2095; ++steps) {
    const double force = std::inner_product(state.begin(), state.end(), weights.begin(), 0.0) > 0 ? 10 : -10;
    const double push = (force + (pole_mass * half_length * spin * spin * std::sin(angle))) / total_mass;
    const double torque =
        ((gravity * std::sin(angle)) - (std::cos(angle) * push)) /
        (half_length * ((4.0 / 3) - (pole_mass * std::pow(std::cos(angle), 2) / total_mass)));
    position += tick * speed;
    speed += tick * (push - (pole_mass * half_length * torque * std::cos(angle) / total_mass));
    angle += tick * spin;
    spin += tick * torque;
  }
  return steps;
}

}  // namespace cart_pole
