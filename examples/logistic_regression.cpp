// A training loop with its own gradient and its own data, which it reads a sample at a time.
//
//     troupe run -n 3 -- build/bin/logistic_regression FILE...
//
// Each file holds any number of records: 8 float32 features and a float32 label, 0 or 1.

#include <troupe/actors/training/training.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

constexpr std::size_t features = 8;

struct record {
  std::array<float, features> x;
  float label;
};

/// Several files as one list of records.
class record_files {
public:
  record_files(troupe::disk& disk, std::vector<std::string> paths) : disk_{disk}, paths_{std::move(paths)} {
    for (const std::string& path : paths_) {
      const std::int64_t bytes = disk_.size(path);
      if (bytes % record_size != 0) {
        throw std::runtime_error{path + " ends inside a record"};
      }
      starts_.push_back(starts_.back() + (bytes / record_size));
    }
  }

  [[nodiscard]] std::int64_t size() const { return starts_.back(); }

  [[nodiscard]] record operator[](std::int64_t index) const {
    const auto file = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
    record found{};
    disk_.read(paths_[file], (index - starts_[file]) * record_size,
               std::as_writable_bytes(std::span{&found, 1}));
    return found;
  }

private:
  static constexpr std::int64_t record_size = sizeof(record);

  troupe::disk& disk_;
  std::vector<std::string> paths_;
  std::vector<std::int64_t> starts_{0};
};

/// The weights are one for each feature, and then the bias.
float score(std::span<const float> weights, const record& sample) {
  return std::inner_product(sample.x.begin(), sample.x.end(), weights.begin(), weights[features]);
}

/// Adds one sample's gradient, and returns its loss.
double backward(std::span<const float> weights, const record& sample, std::span<float> gradients) {
  const float z = score(weights, sample);
  const float slope = (1 / (1 + std::exp(-z))) - sample.label;
  for (std::size_t i = 0; i < features; ++i) {
    gradients[i] += slope * sample.x[i];
  }
  gradients[features] += slope;
  return std::max(z, 0.0F) - (z * sample.label) + std::log1p(std::exp(-std::abs(z)));
}

void train(troupe::node& node, const record_files& data) {
  const std::vector<float> zeros(features + 1);
  troupe::training run{node,
                       {{"weights", zeros}},
                       {.samples = std::ssize(data),
                        .batch = 64,
                        .epochs = 3,
                        .slices = 8,
                        .optimizer = {.type = "adam", .rate = 0.05}}};
  while (troupe::training_step* step = run.next()) {
    for (troupe::slice& slice : step->slices()) {
      double loss_sum = 0;
      for (const std::int64_t index : slice.samples()) {
        loss_sum += backward(step->weights(), data[index], slice.gradients());
      }
      slice.report(loss_sum);
    }
  }

  const std::vector<double> correct =
      run.evaluate(data.size(), 1000, [&](std::int64_t first, std::int64_t count) {
        double hits = 0;
        for (std::int64_t index = first; index < first + count; ++index) {
          const record sample = data[index];
          hits += (score(run.weights(), sample) > 0) == (sample.label == 1) ? 1 : 0;
        }
        return std::vector{hits};
      });
  if (run.trainer() == 0) {
    std::cout << "accuracy " << correct[0] / static_cast<double>(data.size()) << "\nweights" << std::hexfloat;
    for (const float weight : run.weights()) {
      std::cout << ' ' << weight;
    }
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) {
    throw std::invalid_argument{"usage: logistic_regression FILE..."};
  }
  auto node = troupe::node::join();
  train(node, record_files{node.disk(), {argv + 1, argv + argc}});
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
