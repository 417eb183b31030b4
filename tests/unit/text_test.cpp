#include <troupe/cli/launch/line_cutter.hpp>
#include <troupe/messages/text/spelling.hpp>

#include <tests/support/checks.hpp>

#include <algorithm>

namespace troupe::test {
namespace {

/// What comes out, with "~" after a state of a redrawn line and "|" after a whole line.
std::string cut(const std::vector<std::string>& reads) {
  std::string seen;
  const auto note = [&](const std::string& text, bool is_redrawn) {
    seen += text + (is_redrawn ? "~" : "|");
  };
  cli::line_cutter lines;
  std::ranges::for_each(reads, [&](const std::string& bytes) { lines.add(bytes, note); });
  lines.finish(note);
  return seen;
}

BOOST_AUTO_TEST_SUITE(text_test)

BOOST_AUTO_TEST_CASE(text_stays_and_what_could_steer_a_terminal_is_escaped) {
  BOOST_TEST(printable("caf\xc3\xa9 '\xe6\x97\xa5' \\n") == "caf\xc3\xa9 '\xe6\x97\xa5' \\n");
  BOOST_TEST(printable("a\n\x1b[2J\x7f \xc2\x9b caf\xe9") == R"(a\x0a\x1b[2J\x7f \xc2\x9b caf\xe9)");
  CHECK_PROPERTY([](const std::string& any) {
    const std::string shown = printable(any);
    RC_ASSERT(printable(shown) == shown);
    RC_ASSERT(std::ranges::none_of(shown, [](unsigned char byte) { return byte < ' '; }));
  });
}

BOOST_AUTO_TEST_CASE(a_redrawn_line_comes_out_once_in_each_state) {
  BOOST_TEST(cut({"one", " line\r\nlast"}) == "one line\r|last|");
  BOOST_TEST(cut({"\r1", "\r2\r3", "\n"}) == "1~2~3~3|");
  BOOST_TEST(cut({"1\r", "2\r", "done\n"}) == "1~2~done|");
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
