#pragma once

#include <troupe/messages/array.hpp>
#include <troupe/messages/error.hpp>

#include <boost/test/unit_test.hpp>
#include <rapidcheck.h>

#include <cstring>
#include <random>
#include <string>
#include <string_view>
#include <vector>

namespace troupe::test {

/// The text of what `work` throws.
template <class Work>
std::string thrown_by(const Work& work) {
  try {
    work();
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
  return "nothing was thrown";
}

inline boost::test_tools::predicate_result contains(std::string_view text, std::string_view part) {
  boost::test_tools::predicate_result found{text.find(part) != std::string_view::npos};
  found.message() << "\n  \"" << text << "\"\n  lacks \"" << part << '"';
  return found;
}

template <class T>
std::vector<T> values_of(const array_view& view) {
  std::vector<T> values(view.size());
  view.copy_to(values);
  return values;
}

inline bool same_bits(const array_view& left, const array_view& right) {
  return left.type() == right.type() && left.size() == right.size() &&
         (left.size() == 0 || std::memcmp(left.data(), right.data(), left.size_bytes()) == 0);
}

}  // namespace troupe::test

/// Checks that the expression throws, with `part` in the text.
#define CHECK_THROWS(part, ...) \
  BOOST_CHECK(                  \
      ::troupe::test::contains(::troupe::test::thrown_by([&] { static_cast<void>(__VA_ARGS__); }), part))

#define CHECK_CONTAINS(text, part) BOOST_CHECK(::troupe::test::contains(text, part))

/// A RapidCheck property. A failure prints the smallest counter-example, and the RC_PARAMS that replay it.
#define CHECK_PROPERTY(...) BOOST_CHECK(::rc::check(__VA_ARGS__))
