// Learns word embeddings under a dense network that predicts the next word, and prints each word's
// neighbours.
//
//     troupe run -n 2 -- build/bin/next_word /usr/share/common-licenses/GPL-3 EPOCHS WORD...
//
// The embeddings are a sparse table whose keys are hashes of the words, so it needs no list of them.

#include <troupe/actors/training/training.hpp>

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr std::size_t context = 2;  // The words that a prediction sees.
constexpr std::size_t width = 16;
constexpr std::size_t inputs = context * width;
constexpr std::size_t hidden = 64;
constexpr std::size_t classes = 500;  // The most common words, and one for all the others.

/// FNV-1a.
std::uint64_t key_of(const std::string& word) {
  std::uint64_t key = 0xCBF2'9CE4'8422'2325U;
  for (const char letter : word) {
    key = (key ^ static_cast<unsigned char>(letter)) * 0x100'0000'01B3U;
  }
  return key;
}

struct text {
  explicit text(const std::vector<std::byte>& bytes) {
    std::vector<std::string> words(1);
    for (const std::byte byte : bytes) {
      if (const int letter = std::to_integer<int>(byte); std::isalpha(letter) != 0 || letter > 127) {
        words.back() += static_cast<char>(std::tolower(letter));
      } else if (!words.back().empty()) {
        words.emplace_back();
      }
    }
    std::erase(words, "");
    std::map<std::string, int> counts;
    std::ranges::for_each(words, [&](const std::string& word) { ++counts[word]; });
    std::ranges::transform(counts, std::back_inserter(common), [](const auto& entry) { return entry.first; });
    std::ranges::stable_sort(common, std::greater{}, [&](const std::string& word) { return counts[word]; });
    common.resize(std::min(common.size(), classes - 1));
    for (const std::string& word : words) {
      keys.push_back(key_of(word));
      labels.push_back(std::ranges::find(common, word) - common.begin());
    }
  }

  std::vector<std::string> common;
  std::vector<std::uint64_t> keys;
  std::vector<std::size_t> labels;
};

/// output = matrix * input, where each row of the matrix ends with its bias.
void forward(std::span<const float> matrix, std::span<const float> input, std::span<float> output) {
  for (std::size_t i = 0; i < output.size(); ++i) {
    const std::span row = matrix.subspan(i * (input.size() + 1), input.size() + 1);
    output[i] = std::inner_product(input.begin(), input.end(), row.begin(), row.back());
  }
}

/// Adds to the gradients of the matrix and of the input.
void backward(std::span<const float> matrix, std::span<const float> input,
              std::span<const float> output_slope, std::span<float> matrix_slope,
              std::span<float> input_slope) {
  for (std::size_t i = 0; i < output_slope.size(); ++i) {
    const std::size_t row = i * (input.size() + 1);
    for (std::size_t j = 0; j < input.size(); ++j) {
      matrix_slope[row + j] += output_slope[i] * input[j];
      input_slope[j] += output_slope[i] * matrix[row + j];
    }
    matrix_slope[row + input.size()] += output_slope[i];
  }
}

/// Returns the loss of one sample.
double learn(const troupe::training_step& step, troupe::slice& slice, std::span<const float> embedded,
             std::size_t label, std::span<float> embedded_slope) {
  const std::span first = step.weight("first").values<const float>();
  const std::span second = step.weight("second").values<const float>();
  std::array<float, hidden> middle{};
  std::array<float, classes> scores{};
  forward(first, embedded, middle);
  std::ranges::transform(middle, middle.begin(), [](float value) { return std::tanh(value); });
  forward(second, middle, scores);
  std::ranges::transform(scores, scores.begin(),
                         [top = std::ranges::max(scores)](float score) { return std::exp(score - top); });
  const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);
  std::ranges::transform(scores, scores.begin(), [total](float score) { return score / total; });
  const double loss = -std::log(scores[label]);

  scores[label] -= 1;
  std::array<float, hidden> middle_slope{};
  backward(second, middle, scores, slice.gradient("second").values<float>(), middle_slope);
  std::ranges::transform(middle_slope, middle, middle_slope.begin(),
                         [](float slope, float value) { return slope * (1 - (value * value)); });
  backward(first, embedded, middle_slope, slice.gradient("first").values<float>(), embedded_slope);
  return loss;
}

void train_slice(troupe::training& run, const troupe::training_step& step, troupe::slice& slice,
                 const text& data) {
  std::vector<std::uint64_t> keys;
  for (const std::int64_t sample : slice.samples()) {
    keys.insert(keys.end(), &data.keys[sample], &data.keys[sample + context]);
  }
  const troupe::array rows = run.rows("embeddings", keys);
  std::vector<float> row_slopes(rows.size());
  double loss_sum = 0;
  for (std::size_t i = 0; i < slice.samples().size(); ++i) {
    loss_sum +=
        learn(step, slice, rows.values<float>().subspan(i * inputs, inputs),
              data.labels[slice.samples()[i] + context], std::span{row_slopes}.subspan(i * inputs, inputs));
  }
  slice.add_rows("embeddings", keys, row_slopes);
  slice.report(loss_sum);
}

void print_neighbours(troupe::training& run, const std::string& word, std::vector<std::string> others) {
  std::erase(others, word);
  const auto embedding = [&](const std::string& of) {
    return run.rows("embeddings", std::vector{key_of(of)});
  };
  const auto dot = [](const troupe::array& left, const troupe::array& right) {
    return std::inner_product(left.values<float>().begin(), left.values<float>().end(),
                              right.values<float>().begin(), 0.0);
  };
  const troupe::array own = embedding(word);
  std::multimap<double, std::string, std::greater<>> by_cosine;
  for (const std::string& other : others) {
    const troupe::array theirs = embedding(other);
    by_cosine.emplace(dot(own, theirs) / std::sqrt(dot(theirs, theirs)), other);
  }
  std::cout << word << ':';
  for (int shown = 0; const auto& [cosine, other] : by_cosine) {
    std::cout << (++shown <= 3 ? ' ' + other : "");
  }
  std::cout << '\n';
}

std::vector<float> random_matrix(std::size_t rows, std::size_t columns) {
  std::vector<float> values(rows * (columns + 1));
  std::ranges::generate(values, [random = std::mt19937{static_cast<unsigned>(rows)}]() mutable {
    return (static_cast<float>(random() % 2001) - 1000) / 10'000;
  });
  return values;
}

void train(troupe::node& node, const std::vector<std::string>& arguments) {
  const text data{node.disk().read_all(arguments[0])};
  const std::vector<float> first = random_matrix(hidden, inputs);
  const std::vector<float> second = random_matrix(classes, hidden);
  double epoch_loss = 0;  // After a loss it goes back with the weights.
  troupe::training run{
      node,
      {{"first", first}, {"second", second}},
      {.samples = std::ssize(data.keys) - std::int64_t{context},
       .batch = 64,
       .epochs = std::stoi(arguments[1]),
       .slices = 4,
       .optimizer = {.type = "adam", .rate = 0.005},
       .tables = {{.name = "embeddings", .width = width}},
       .clip_norm = 5,
       .save_state =
           [&] { return std::string{reinterpret_cast<const char*>(&epoch_loss), sizeof epoch_loss}; },
       .load_state =
           [&](std::string_view bytes) {
             bytes.copy(reinterpret_cast<char*>(&epoch_loss), sizeof epoch_loss);
           }}};
  for (bool more = true; more;) {
    troupe::training_step* step = run.next();
    more = step != nullptr;
    epoch_loss += run.progress().loss_sum;
    if (run.progress().ended_epoch()) {
      if (run.trainer() == 0 && !(more && step->is_replay())) {
        std::cout << "loss " << epoch_loss / static_cast<double>(data.keys.size() - context) << '\n'
                  << std::flush;
      }
      epoch_loss = 0;
    }
    if (!more) {
      break;
    }
    for (troupe::slice& slice : step->slices()) {
      train_slice(run, *step, slice, data);
    }
  }
  for (std::size_t i = 2; i < arguments.size() && run.trainer() == 0; ++i) {
    print_neighbours(run, arguments[i], data.common);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: next_word FILE EPOCHS WORD...\n";
    return 2;
  }
  try {
    auto node = troupe::node::join();
    train(node, {argv + 1, argv + argc});
  } catch (const std::exception& failure) {
    std::cerr << "next_word: " << failure.what() << '\n';
    return 1;
  }
}
