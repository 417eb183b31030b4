#include <troupe/cli/launch/orphans.hpp>

#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>
#include <string>

namespace troupe::cli {

std::vector<living_child> list_children(int signal) {
  // The fields of /proc/PID/stat, counted from the one after the name.
  constexpr std::size_t state = 0;
  constexpr std::size_t parent = 1;
  constexpr std::size_t session = 3;
  constexpr std::size_t ignored_signals = 30;

  std::vector<living_child> children;
  std::error_code failure;
  for (std::filesystem::directory_iterator entry{"/proc", failure}; !failure && entry != end(entry);
       entry.increment(failure)) {
    std::string text;
    std::getline(std::ifstream{entry->path() / "stat"}, text, '\0');
    std::istringstream rest{text.substr(text.rfind(')') + 1)};
    const std::vector<std::string> fields{std::istream_iterator<std::string>{rest}, {}};
    if (fields.size() > ignored_signals && fields[state] != "Z" &&
        fields[parent] == std::to_string(getpid()) && fields[session] == std::to_string(getsid(0))) {
      const std::uint64_t ignored = std::stoull(fields[ignored_signals]);
      children.push_back(
          {std::stoi(text), (ignored & (std::uint64_t{1} << static_cast<unsigned>(signal - 1))) != 0});
    }
  }
  return children;
}

}  // namespace troupe::cli
