// Federated averaging of a linear classifier over unequal shares of Fashion-MNIST.
//
//     troupe run -n 3 -- build/bin/federated_averaging [FOLDER]
//
// Rank r holds r + 1 shares of the training set. The nodes form a star: each connects only to the head.

#include <troupe/actors/collectives/group.hpp>

#include <zlib.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

constexpr std::size_t pixels = 784;
constexpr std::size_t classes = 10;
constexpr int rounds = 5;

struct image {
  std::array<float, pixels + 1> values;  // The last is 1, for the bias.
  std::size_t label;
};

std::vector<std::uint8_t> read_gzipped(const std::string& path, std::size_t first, std::size_t count) {
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file{gzopen(path.c_str(), "rb"), gzclose};
  std::vector<std::uint8_t> bytes(count);
  if (!file || gzseek(file.get(), static_cast<z_off_t>(first), SEEK_SET) < 0 ||
      gzfread(bytes.data(), 1, count, file.get()) != count) {
    throw std::runtime_error{"cannot read " + path};
  }
  return bytes;
}

/// This rank's share of a set of `total` images.
std::vector<image> load_share(const std::string& prefix, std::size_t total, const troupe::group& sites) {
  const auto start_of = [&](std::size_t rank) {
    return total * rank * (rank + 1) / sites.size() / (sites.size() + 1);
  };
  const std::size_t first = start_of(sites.rank());
  std::vector<image> images(start_of(sites.rank() + 1) - first);
  const auto bytes =
      read_gzipped(prefix + "-images-idx3-ubyte.gz", 16 + (first * pixels), images.size() * pixels);
  const auto labels = read_gzipped(prefix + "-labels-idx1-ubyte.gz", 8 + first, images.size());
  for (std::size_t i = 0; i < images.size(); ++i) {
    std::ranges::transform(std::span{bytes}.subspan(i * pixels, pixels), images[i].values.begin(),
                           [](std::uint8_t pixel) { return static_cast<float>(pixel) / 255; });
    images[i].values.back() = 1;
    images[i].label = labels[i];
  }
  return images;
}

std::array<float, classes> scores_of(const image& sample, const std::vector<float>& weights) {
  std::array<float, classes> scores{};
  for (std::size_t label = 0; label < classes; ++label) {
    scores[label] = std::transform_reduce(sample.values.begin(), sample.values.end(),
                                          &weights[label * (pixels + 1)], 0.0F);
  }
  return scores;
}

/// One epoch of SGD on softmax cross-entropy.
void train_locally(std::vector<float>& weights, const std::vector<image>& images, float rate) {
  for (const image& sample : images) {
    std::array odds = scores_of(sample, weights);
    std::ranges::transform(odds, odds.begin(),
                           [top = std::ranges::max(odds)](float score) { return std::exp(score - top); });
    const float total = std::reduce(odds.begin(), odds.end());
    for (std::size_t label = 0; label < classes; ++label) {
      const float step = rate * ((odds[label] / total) - (label == sample.label ? 1.0F : 0.0F));
      for (std::size_t i = 0; i <= pixels; ++i) {
        weights[(label * (pixels + 1)) + i] -= step * sample.values[i];
      }
    }
  }
}

/// Each site's model counts in proportion to its samples.
void average(troupe::group& sites, std::vector<float>& weights, std::size_t samples) {
  std::array total{samples};
  sites.allreduce(total);
  for (float& weight : weights) {
    weight *= static_cast<float>(samples) / static_cast<float>(total[0]);
  }
  sites.allreduce(weights);
}

double accuracy(troupe::group& sites, const std::vector<float>& weights, const std::vector<image>& images) {
  const auto is_right = [&](const image& sample) {
    const std::array scores = scores_of(sample, weights);
    return scores.at(sample.label) == std::ranges::max(scores);
  };
  std::array counts{std::ranges::count_if(images, is_right), std::ssize(images)};
  sites.allreduce(counts);
  return static_cast<double>(counts[0]) / static_cast<double>(counts[1]);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string folder = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
  auto node = troupe::node::join({.topology = troupe::topology::star});
  troupe::group sites{node};
  const std::vector<image> train = load_share(folder + "/train", 60'000, sites);
  const std::vector<image> test = load_share(folder + "/t10k", 10'000, sites);
  std::cout << train.size() << " samples\n";

  std::vector<float> weights(classes * (pixels + 1));
  for (int round = 1; round <= rounds; ++round) {
    train_locally(weights, train, 0.01F / static_cast<float>(round));
    average(sites, weights, train.size());
    const double score = accuracy(sites, weights, test);
    if (sites.rank() == 0) {
      std::cout << "round " << round << ": test accuracy " << score << '\n' << std::flush;
    }
  }
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
