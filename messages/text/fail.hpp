#pragma once

#include <troupe/messages/error.hpp>

#include <fmt/format.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

namespace troupe {

template <class... Arguments>
[[nodiscard]] error make_error(errc code, fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  return {code, fmt::format(text, std::forward<Arguments>(arguments)...)};
}

template <class... Arguments>
[[noreturn]] void fail(errc code, fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  throw make_error(code, text, std::forward<Arguments>(arguments)...);
}

/// Throws `errc::invalid_argument`.
template <class... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  fail(errc::invalid_argument, text, std::forward<Arguments>(arguments)...);
}

/// The error of a system call that has just failed.
[[nodiscard]] inline error system_failure(std::string_view activity, int number = errno) {
  return make_error(number == ENOMEM ? errc::out_of_memory : errc::system, "{}: {}", activity,
                    std::generic_category().message(number));
}

/// Calls `work`, and puts what `activity()` returns in front of any error.
template <class Activity, class Work>
decltype(auto) explain_failure(const Activity& activity, const Work& work) {
  try {
    return work();
  } catch (const std::exception&) {
    throw error::from().during(activity());
  }
}

}  // namespace troupe
