#pragma once

// Clusters under Boost.Test. This is the only part of the kit that needs a test framework.

#include <troupe/runtime/testing/cluster.hpp>

#include <boost/test/framework.hpp>
#include <boost/test/tree/observer.hpp>
#include <boost/test/unit_test.hpp>

#include <functional>
#include <optional>
#include <string>

namespace troupe::testing {

/// For BOOST_FIXTURE_TEST_CASE. Assertions may stand anywhere in a simulated test, also in its nodes and
/// actors.
class boost_fixture : private boost::unit_test::test_observer {
public:
  boost_fixture() { boost::unit_test::framework::register_observer(*this); }
  ~boost_fixture() override { boost::unit_test::framework::deregister_observer(*this); }

  boost_fixture(const boost_fixture&) = delete;
  boost_fixture& operator=(const boost_fixture&) = delete;

  /// Like `testing::explore`, but a failed assertion ends the search too. Either kind of failure ends the
  /// test case, with the seed and the messages that led up to it.
  void explore(const cluster_options& options, int seeds, const std::function<void(cluster&)>& test) {
    try {
      testing::explore(options, seeds, [&](cluster& simulated) {
        current_ = &simulated;
        try {
          test(simulated);
        } catch (...) {
          current_ = nullptr;
          if (!report_) {  // Otherwise the assertion came first.
            throw;
          }
        }
        current_ = nullptr;
        if (report_) {
          throw failure{"the first failed assertion above came after this" + *report_};
        }
      });
    } catch (const failure& found) {
      BOOST_FAIL(found.what());
    }
  }

private:
  void assertion_result(boost::unit_test::assertion_result outcome) override {
    if (outcome == boost::unit_test::AR_FAILED && current_ != nullptr && !report_) {
      report_ = current_->report();
    }
  }

  const cluster* current_ = nullptr;
  std::optional<std::string> report_;
};

}  // namespace troupe::testing
