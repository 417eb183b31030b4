#include <troupe/cli/data/data_files.hpp>
#include <troupe/cli/output.hpp>
#include <troupe/messages/text/fail.hpp>
#include <troupe/runtime/os/os_disk.hpp>

#include <algorithm>
#include <cctype>
#include <map>
#include <optional>
#include <set>

namespace troupe::cli {
namespace {

namespace fs = std::filesystem;

/// The names that each of the four arrays may have, the usual one first.
using naming = std::array<std::array<std::string, 2>, 4>;

const std::array<naming, 2>& namings() {
  static const std::array<naming, 2> all{naming{{{"train_x.npy", "x_train.npy"},
                                                 {"train_y.npy", "y_train.npy"},
                                                 {"test_x.npy", "x_test.npy"},
                                                 {"test_y.npy", "y_test.npy"}}},
                                         naming{{{"train-images-idx3-ubyte", "train-images.idx3-ubyte"},
                                                 {"train-labels-idx1-ubyte", "train-labels.idx1-ubyte"},
                                                 {"t10k-images-idx3-ubyte", "t10k-images.idx3-ubyte"},
                                                 {"t10k-labels-idx1-ubyte", "t10k-labels.idx1-ubyte"}}}};
  return all;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::string without_gz(const fs::path& name) {
  return name.extension() == ".gz" ? name.stem() : name;
}

bool is_archive(const fs::path& file) {
  return lower_case(file.extension().string()) == ".npz";
}

/// The arrays that are there, by their names in lower case and without ".gz".
class array_index {
public:
  void add_file(const fs::path& file) {
    const std::string name = lower_case(file.filename().string());
    arrays_.emplace(without_gz(name), array_location{file});
  }

  /// Its member x of train.npz goes by train_x too, and the only member of train_x.npz by that name.
  void add_archive(const fs::path& file) {
    const std::vector<std::string> members =
        explain_failure([&] { return file.string(); }, [&] { return list_members(file); });
    const std::string stem = lower_case(file.stem().string());
    for (const std::string& member : members) {
      members_.push_back(array_location{file, member}.name());
      const std::string own = lower_case(member);
      for (const std::string& name :
           std::set{own, fmt::format("{}_{}", stem, own), members.size() == 1 ? stem + ".npy" : own}) {
        arrays_.emplace(name, array_location{file, member});
      }
    }
  }

  /// The naming of which most arrays are there, and how many.
  [[nodiscard]] std::pair<const naming*, std::ptrdiff_t> best_naming() const {
    const auto present = [this](const naming& names) {
      return std::ranges::count_if(
          names, [this](const auto& both) { return arrays_.contains(both[0]) || arrays_.contains(both[1]); });
    };
    const naming& best = *std::ranges::max_element(namings(), {}, present);
    return {&best, present(best)};
  }

  [[nodiscard]] std::optional<array_location> find(std::span<const std::string> names) const {
    std::vector<array_location> found;
    for (const std::string& name : names) {
      const auto [first, end] = arrays_.equal_range(name);
      for (auto entry = first; entry != end; ++entry) {
        found.push_back(entry->second);
      }
    }
    // A file with just one of the names wins. Each list has a plain file before its gzipped twin.
    const auto exact = std::ranges::find_if(found, [&](const array_location& one) {
      return std::ranges::count(names, without_gz(one.file.filename())) > 0;
    });
    const auto rival = std::ranges::find_if(found, [&](const array_location& one) {
      const array_location& chosen = exact != found.end() ? *exact : found.front();
      return one.text() != chosen.text() && one.text() != chosen.text() + ".gz";
    });
    if (exact != found.end()) {
      if (rival != found.end()) {
        warn(fmt::format("{} is read, and not {}", exact->text(), rival->text()));
      }
      return *exact;
    }
    if (rival != found.end()) {
      refuse("{} and {} could both be meant; move one away", found.front().text(), rival->text());
    }
    return found.empty() ? std::nullopt : std::optional{found.front()};
  }

  /// For an error: what the archives hold.
  [[nodiscard]] std::string describe_archives() const {
    constexpr std::size_t most_shown = 8;
    return members_.empty()
               ? ""
               : fmt::format(
                     "; the arrays in NPZ files must be train_x, train_y, test_x and test_y, or x and y in a "
                     "folder's train.npz and test.npz, and are {}",
                     fmt::join(std::span{members_}.first(std::min(members_.size(), most_shown)), ", "));
  }

private:
  std::vector<std::string> members_;
  std::multimap<std::string, array_location> arrays_;
};

/// Archives are opened only if the other files are not enough.
array_index index_of(const fs::path& place) {
  array_index index;
  std::error_code failure;
  if (!fs::is_directory(place, failure)) {
    if (failure || !is_archive(place)) {
      refuse("{}: {}", place.string(),
             failure ? failure.message() : "it is neither a folder nor an NPZ file");
    }
    index.add_archive(place);
    return index;
  }
  std::vector<fs::path> archives;
  for (const std::string& name : os_disk{}.list(place)) {
    // Some downloads unpack to a folder with the file's name, and macOS leaves hidden twins.
    if (const fs::path file = place / name; !fs::is_directory(file, failure) && !name.starts_with("._")) {
      is_archive(file) ? archives.push_back(file) : index.add_file(file);
    }
  }
  if (index.best_naming().second < 4) {
    std::ranges::for_each(archives, [&](const fs::path& file) { index.add_archive(file); });
  }
  return index;
}

}  // namespace

data_files find_data_files(const fs::path& place) {
  const array_index index = index_of(place);
  const auto [names, present] = index.best_naming();
  if (present == 0) {
    refuse("{}: it holds neither {} nor {}{}", place.string(), namings()[1][0][0], namings()[0][0][0],
           index.describe_archives());
  }
  data_files files;
  std::ranges::transform(*names, files.begin(), [&](const auto& both) {
    const std::optional<array_location> found = index.find(both);
    if (!found) {
      refuse("{}: the file is missing{}", (place / both[0]).string(), index.describe_archives());
    }
    return *found;
  });
  return files;
}

}  // namespace troupe::cli
