#include <troupe/cli/data/array_file.hpp>
#include <troupe/cli/data/data_files.hpp>
#include <troupe/cli/data/dataset.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/runtime/os/shared_memory.hpp>

#include <algorithm>
#include <cmath>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t max_classes = std::int64_t{1} << 20;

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

/// Also gives their type and shape as stored.
table read_features(const array_location& where, array_spec& stored) {
  array_file file{where};
  stored = file.spec();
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
table read_labels(const array_location& where, std::int64_t sample_count, std::int64_t& classes) {
  array_file file{where};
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

samples read_samples(const array_location& features, const array_location& labels, array_spec& stored,
                     std::int64_t& classes) {
  samples part{.features = explain_failure([&] { return features.text(); },
                                           [&] { return read_features(features, stored); })};
  const std::int64_t count = part.features.values.shape()[0];
  part.labels =
      explain_failure([&] { return labels.text(); }, [&] { return read_labels(labels, count, classes); });
  if (count != part.count()) {
    refuse("{}: it has {} labels, but {} has {} samples", labels.text(), part.count(), features.name(),
           count);
  }
  return part;
}

/// Without the dimensions of length 1.
extents sample_shape(const array_spec& stored) {
  extents shape;
  std::copy_if(stored.shape.begin() + 1, stored.shape.end(), std::back_inserter(shape),
               [](std::int64_t length) { return length != 1; });
  return shape;
}

void check_features_alike(const data_files& files, const array_spec& train, const array_spec& test) {
  const extents train_shape = sample_shape(train);
  const extents test_shape = sample_shape(test);
  if (train_shape != test_shape) {
    const std::string difference =
        fmt::format("{}: its samples have the shape [{}], but those of {} have [{}]", files[2].text(),
                    fmt::join(test_shape, ", "), files[0].name(), fmt::join(train_shape, ", "));
    if (train_shape.size() > 1 && test_shape.size() > 1) {
      refuse("{}; transpose or reshape one", difference);
    }
    warn(difference + "; they are taken to be flattened in C order");
  }
  if ((train.type == element_type::uint8) != (test.type == element_type::uint8)) {
    warn(fmt::format("{} is {}, and {} is {}; only uint8 is divided by 255", files[2].text(),
                     to_string(test.type), files[0].name(), to_string(train.type)));
  }
}

/// A small training set may lack a rare class. More likely one file counts from 1.
void check_labels_alike(const data_files& files, const dataset& data) {
  std::vector<bool> trained(data.classes);
  for (const std::int64_t label : data.train.labels.values.values<std::int64_t>()) {
    trained[label] = true;
  }
  const std::span labels = data.test.labels.values.values<std::int64_t>();
  const auto is_new = [&](std::int64_t label) { return !trained[label]; };
  if (const auto first = std::ranges::find_if(labels, is_new); first != labels.end()) {
    warn(fmt::format(
        "{}: {} of its {} samples have a label, such as {}, that {} lacks; do both count from 0?",
        files[3].text(), std::ranges::count_if(labels, is_new), labels.size(), *first, files[1].name()));
  }
}

}  // namespace

table table::open(descriptor file, array_spec spec, bool writable) {
  const auto memory = std::make_shared<mapping>(file, writable);
  return {std::move(file),
          array::adopt({memory->bytes().data(), std::move(spec), {.read_only = !writable}}, memory)};
}

dataset load_dataset(const fs::path& place) {
  const data_files files = find_data_files(place);
  dataset data;
  array_spec train;
  array_spec test;
  data.train = read_samples(files[0], files[1], train, data.classes);
  data.test = read_samples(files[2], files[3], test, data.classes);
  if (data.test.width() != data.train.width()) {
    refuse("{}: its samples have {} values each, but those of {} have {}", files[2].text(), data.test.width(),
           files[0].name(), data.train.width());
  }
  check_features_alike(files, train, test);
  check_labels_alike(files, data);
  return data;
}

}  // namespace troupe::cli
