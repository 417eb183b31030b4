#include <troupe/cli/data/array_file.hpp>
#include <troupe/cli/data/dataset.hpp>
#include <troupe/runtime/os/shared_memory.hpp>

#include <algorithm>
#include <cmath>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t max_classes = std::int64_t{1} << 20;

/// Training features and labels, then test features and labels.
using file_set = std::array<fs::path, 4>;

bool is_present(const fs::path& file) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(file, ignored));
}

/// The first of `names` that is there, plain or gzipped; failing that, the first.
fs::path pick(const fs::path& folder, std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    for (const char* suffix : {"", ".gz"}) {
      std::error_code ignored;  // Some archives unpack to a folder with the file's name.
      if (fs::path file = folder / (name + suffix); is_present(file) && !fs::is_directory(file, ignored)) {
        return file;
      }
    }
  }
  return folder / *names.begin();
}

file_set find_files(const fs::path& folder) {
  if (std::error_code failure; !fs::is_directory(folder, failure)) {
    refuse("{}: {}", folder.string(), failure ? failure.message() : "it is not a folder");
  }
  const auto idx = [&](std::string_view part, std::string_view contents, int rank) {
    return pick(folder, {fmt::format("{}-{}-idx{}-ubyte", part, contents, rank),
                         fmt::format("{}-{}.idx{}-ubyte", part, contents, rank)});
  };
  const file_set npy{pick(folder, {"train_x.npy"}), pick(folder, {"train_y.npy"}),
                     pick(folder, {"test_x.npy"}), pick(folder, {"test_y.npy"})};
  const file_set mnist{idx("train", "images", 3), idx("train", "labels", 1), idx("t10k", "images", 3),
                       idx("t10k", "labels", 1)};
  const auto npy_count = std::ranges::count_if(npy, is_present);
  const auto mnist_count = std::ranges::count_if(mnist, is_present);
  if (npy_count + mnist_count == 0) {
    refuse("{}: it holds neither {} nor {}", folder.string(), mnist[0].filename().string(),
           npy[0].filename().string());
  }
  const file_set& files = npy_count >= mnist_count ? npy : mnist;
  if (const auto* missing = std::ranges::find_if_not(files, is_present); missing != files.end()) {
    refuse("{}: the file is missing", missing->string());
  }
  return files;
}

table make_table(const array_spec& spec) {
  return table::open(make_memory_file(spec.size_bytes()), spec, true);
}

/// The number of samples, and of elements in each.
extents as_matrix(const array_spec& spec) {
  if (spec.shape.empty() || spec.size() == 0) {
    refuse("it holds {}, and so no samples", to_string(spec));
  }
  return {spec.shape[0], spec.size() / spec.shape[0]};
}

table read_features(const fs::path& path) {
  array_file file{path};
  const bool pixels = file.spec().type == element_type::uint8;
  table features = make_table({pixels ? element_type::uint8 : element_type::float32, as_matrix(file.spec())});
  file.read_into(features.values.writable().reshaped(file.spec().shape));
  if (!pixels) {
    const std::span values = features.values.values<float>();
    const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
    if (bad != values.end()) {
      refuse("sample {} has a value that is not finite as float32 ({})",
             (bad - values.begin()) / features.values.shape()[1], *bad);
    }
  }
  return features;
}

std::int64_t class_of(std::span<const double> row, std::size_t sample) {
  if (row.size() > 1) {
    if (std::ranges::count(row, 1) != 1 || std::ranges::count(row, 0) != std::ssize(row) - 1) {
      refuse("it has {} values for each sample, and those of sample {} are not one-hot", row.size(), sample);
    }
    return std::ranges::find(row, 1) - row.begin();
  }
  if (row[0] != std::floor(row[0]) || row[0] < 0 || row[0] >= max_classes) {
    refuse("the label of sample {} is {}, and must be a whole number from 0 to {}", sample, row[0],
           max_classes - 1);
  }
  return static_cast<std::int64_t>(row[0]);
}

/// Also raises `classes` to what the labels need.
table read_labels(const fs::path& path, std::int64_t sample_count, std::int64_t& classes) {
  array_file file{path};
  extents shape = as_matrix(file.spec());
  if (sample_count > 1 && shape[0] == 1 &&
      file.spec().shape.size() == 2) {  // A row vector, as MATLAB saves labels.
    std::swap(shape[0], shape[1]);
  }
  const table stored = make_table({element_type::float64, file.spec().shape});
  file.read_into(stored.values.writable());

  table labels = make_table({element_type::int64, {shape[0]}});
  const std::span rows = stored.values.values<double>();
  const std::span found = labels.values.writable().values<std::int64_t>();
  for (std::size_t sample = 0; sample < found.size(); ++sample) {
    found[sample] = class_of(rows.subspan(sample * shape[1], shape[1]), sample);
  }
  classes = std::max({classes, shape[1], std::ranges::max(found) + 1});
  return labels;
}

samples read_samples(const fs::path& features, const fs::path& labels, std::int64_t& classes) {
  samples part{.features = explain_failure([&] { return features.string(); },
                                           [&] { return read_features(features); })};
  const std::int64_t count = part.features.values.shape()[0];
  part.labels =
      explain_failure([&] { return labels.string(); }, [&] { return read_labels(labels, count, classes); });
  if (count != part.count()) {
    refuse("{}: it has {} labels, but {} has {} samples", labels.string(), part.count(),
           features.filename().string(), count);
  }
  return part;
}

}  // namespace

table table::open(descriptor file, array_spec spec, bool writable) {
  const auto memory = std::make_shared<mapping>(file, writable);
  return {std::move(file),
          array::adopt({memory->bytes().data(), std::move(spec), {.read_only = !writable}}, memory)};
}

dataset load_dataset(const fs::path& folder) {
  const file_set files = find_files(folder);
  dataset data;
  data.train = read_samples(files[0], files[1], data.classes);
  data.test = read_samples(files[2], files[3], data.classes);
  if (data.test.width() != data.train.width()) {
    refuse("{}: its samples have {} values each, but those of {} have {}", files[2].string(),
           data.test.width(), files[0].filename().string(), data.train.width());
  }
  return data;
}

}  // namespace troupe::cli
