// A convolutional network in libtorch, trained on Fashion-MNIST through array views.
//
//     troupe run -n 2 -- build/bin/libtorch_cnn [SAMPLES]
//
// The tensors are views of the run's weights and gradients. libtorch differentiates, and the shards update.

#include <troupe/actors/training/training.hpp>

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/autograd.h>
#include <zlib.h>

#include <array>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

namespace {

constexpr std::array names{"first", "second", "classes"};

/// The first records of an IDX file of bytes.
at::Tensor read_idx(const std::string& name, int header, at::IntArrayRef shape) {
  const std::string path = "/usr/share/datasets/fashion-mnist/" + name + "-ubyte.gz";
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file{gzopen(path.c_str(), "rb"), gzclose};
  at::Tensor bytes = at::empty(shape, at::kByte);
  if (!file || gzseek(file.get(), header, SEEK_SET) < 0 ||
      gzfread(bytes.data_ptr(), 1, bytes.nbytes(), file.get()) != bytes.nbytes()) {
    throw std::runtime_error{"cannot read that many samples from " + path};
  }
  return bytes;
}

struct labelled_images {
  labelled_images(const std::string& part, std::int64_t count)
      : images{read_idx(part + "-images-idx3", 16, {count, 1, 28, 28})},
        labels{read_idx(part + "-labels-idx1", 8, {count}).to(at::kLong)} {}

  at::Tensor images;
  at::Tensor labels;
};

troupe::array_view view_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), {troupe::element_type::float32, tensor.sizes().vec()}};
}

at::Tensor tensor_of(const troupe::array_view& view) {
  return at::from_blob(const_cast<std::byte*>(view.data()), view.shape(), at::kFloat);
}

at::Tensor logits_of(const std::vector<at::Tensor>& weights, const at::Tensor& images) {
  const at::Tensor first = at::conv2d(images / 255, weights[0], {}, /*stride=*/2).relu();
  const at::Tensor second = at::conv2d(first, weights[1], {}, /*stride=*/2).relu();
  return at::linear(second.flatten(1), weights[2]);
}

void train(std::int64_t samples) {
  at::set_num_threads(1);  // The bits of a convolution depend on it.
  at::manual_seed(0);
  const labelled_images data{"train", samples};
  const std::array first{at::randn({16, 1, 3, 3}) * 0.4, at::randn({32, 16, 3, 3}) * 0.1,
                         at::zeros({10, 1152})};

  auto node = troupe::node::join();
  troupe::training run{
      node,
      {{names[0], view_of(first[0])}, {names[1], view_of(first[1])}, {names[2], view_of(first[2])}},
      {.samples = samples,
       .batch = 128,
       .epochs = 2,
       .slices = 4,
       .optimizer = {.type = "adam", .rate = 0.003},
       .shard_device = "cpu"}};
  std::vector<at::Tensor> weights;
  weights.reserve(names.size());
  for (const char* name : names) {
    weights.push_back(tensor_of(run.weight(name)).requires_grad_());
  }

  while (troupe::training_step* step = run.next()) {
    for (troupe::slice& slice : step->slices()) {
      const at::Tensor rows = at::tensor(at::IntArrayRef{slice.samples().data(), slice.samples().size()});
      const at::Tensor loss =
          at::cross_entropy_loss(logits_of(weights, data.images.index_select(0, rows)),
                                 data.labels.index_select(0, rows), {}, at::Reduction::Sum);
      const std::vector<at::Tensor> gradients = torch::autograd::grad({loss}, weights);
      for (std::size_t i = 0; i < names.size(); ++i) {
        tensor_of(slice.gradient(names[i])).copy_(gradients[i]);
      }
      slice.report(loss.item<double>());
    }
  }

  if (run.trainer() == 0) {
    const at::NoGradGuard no_gradients;
    const labelled_images test{"t10k", 10'000};
    const at::Tensor right = logits_of(weights, test.images).argmax(1) == test.labels;
    std::cout << "accuracy " << right.sum().item<double>() / 10'000 << " with a last loss of "
              << std::setprecision(17) << run.progress().loss_sum / run.progress().weight << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    train(argc > 1 ? std::stoll(argv[1]) : 60'000);
  } catch (const std::exception& failure) {
    std::cerr << failure.what() << '\n';
    return 1;
  }
}
