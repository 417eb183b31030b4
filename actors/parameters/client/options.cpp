#include <troupe/actors/parameters/options.hpp>
#include <troupe/messages/text/fail.hpp>

#include <charconv>
#include <limits>

namespace troupe {

consistency consistency::stale(std::int64_t lag) {
  if (lag < 0) {
    refuse("a trainer cannot lag by {} pushes", lag);
  }
  consistency mode;
  mode.lag_ = lag;
  return mode;
}

consistency consistency::async() {
  return stale(std::numeric_limits<std::int64_t>::max());
}

consistency consistency::parse(std::string_view text) {
  if (text == "sync" || text == "async") {
    return text == "sync" ? sync() : async();
  }
  constexpr std::string_view prefix = "stale:";
  std::int64_t lag = -1;
  if (!text.starts_with(prefix) ||
      std::from_chars(text.begin() + prefix.size(), text.end(), lag).ptr != text.end() || lag < 0) {
    refuse("'{}' is not sync, async, or stale:N with a whole number N", text);
  }
  return stale(lag);
}

std::string to_string(const consistency& mode) {
  if (mode.is_sync()) {
    return "sync";
  }
  return mode == consistency::async() ? "async" : fmt::format("stale:{}", mode.lag());
}

}  // namespace troupe
