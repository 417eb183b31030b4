#include <troupe/actors/collectives/group.hpp>
#include <troupe/assembly/start_node.hpp>
#include <troupe/cli/commands.hpp>
#include <troupe/runtime/links/handshake.hpp>

#include <tests/support/checks.hpp>
#include <tests/support/narrow_wire.hpp>
#include <tests/support/real_job.hpp>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

namespace troupe::test {
namespace {

struct certificates {
  certificates() {
    std::string name = std::filesystem::temp_directory_path() / "troupe-XXXXXX";
    folder = mkdtemp(name.data());
    cli::make_certificates({.folder = folder});
  }

  ~certificates() { std::filesystem::remove_all(folder); }

  certificates(const certificates&) = delete;
  certificates& operator=(const certificates&) = delete;

  std::filesystem::path folder;
};

void pass_on(stream& from, stream& to, std::size_t most = 256) {
  std::vector<std::byte> bytes(most);
  if (const std::size_t count = from.read(bytes).value(); count > 0) {
    BOOST_TEST_REQUIRE(to.write(std::span{bytes}.first(count)).value() == count);
  }
}

/// Returns whether both ends have succeeded.
bool shake_hands(
    const job_settings& near_job, const job_settings& far_job, std::unique_ptr<stream>& near,
    std::unique_ptr<stream>& far, const std::function<void(int)>& between = [](int) {}) {
  const auto home = make_os_environment();
  link_security near_security{near_job};
  link_security far_security{far_job};
  handshake dialler{*home, link_role::dialler, near_security};
  handshake acceptor{*home, link_role::acceptor, far_security};
  for (int round = 0; round < 20; ++round) {
    acceptor.advance(far).value();
    dialler.advance(near).value();
    between(round);
  }
  return dialler.succeeded() && acceptor.succeeded();
}

bool is_readable(narrow_wire& wire) {
  const std::span secret = std::as_bytes(std::span{"the weights"});
  BOOST_TEST(wire.near->write(secret).value() == secret.size());
  return !std::ranges::search(wire.there, secret).empty();
}

BOOST_FIXTURE_TEST_SUITE(tls_test, certificates)

BOOST_AUTO_TEST_CASE(bytes_cross_whole_and_unreadable_while_keys_change) {
  const tls_context tls{folder, 3};
  narrow_wire wire;
  wire.near = tls.wrap(std::move(wire.near), link_role::dialler);
  wire.far = tls.wrap(std::move(wire.far), link_role::acceptor);
  for (bool is_up = false; !is_up;) {
    is_up = static_cast<tls_stream&>(*wire.near).establish().value();
    is_up = static_cast<tls_stream&>(*wire.far).establish().value() && is_up;
  }
  std::vector<std::byte> sent(300'000);
  std::ranges::generate(sent, [next = 0]() mutable { return static_cast<std::byte>(next++ % 251); });
  std::vector<std::byte> received(sent.size());
  for (std::size_t written = 0, read = 0; read < sent.size();) {
    written += written < sent.size() ? wire.near->write(std::span{sent}.subspan(written)).value() : 0;
    BOOST_TEST_REQUIRE(std::ranges::search(wire.there, std::span{sent}.first(8)).empty());
    read += wire.far->read(std::span{received}.subspan(read)).value();
  }
  BOOST_TEST((received == sent));

  wire.near->write(std::span{sent}.first(10)).value();
  wire.there.back() ^= std::byte{1};
  CHECK_THROWS("TLS: decryption failed", wire.far->read(received).value());
}

BOOST_AUTO_TEST_CASE(a_session_is_broken_when_its_connection_is) {
  narrow_wire wire;
  auto& connection = static_cast<narrow_stream&>(*wire.near);
  const auto session = tls_context{folder}.wrap(std::move(wire.near), link_role::dialler);
  BOOST_TEST(!session->is_broken());
  connection.broken = true;
  BOOST_TEST(session->is_broken());
}

BOOST_AUTO_TEST_CASE(a_certificate_alone_does_not_let_anyone_stand_between_two_nodes) {
  const tls_context tls{folder};
  narrow_wire left;
  narrow_wire right;
  const auto relay = [&](int round) {
    if (round == 0) {
      pass_on(*right.near, *left.far, 48);
    } else if (round == 1) {
      pass_on(*left.far, *right.near, 48);
      left.far = tls.wrap(std::move(left.far), link_role::acceptor);
      right.near = tls.wrap(std::move(right.near), link_role::dialler);
    } else if (static_cast<tls_stream&>(*right.near).establish().value()) {
      pass_on(*left.far, *right.near);
    }
  };
  const job_settings job{.secret = "a secret", .tls = folder};
  CHECK_THROWS("does not know the job's secret", shake_hands(job, job, left.near, right.far, relay));
}

BOOST_AUTO_TEST_CASE(every_lane_and_the_star_work_and_go_on_when_a_peer_has_left) {
  for (const auto& [lane, threads] : every_lane) {
    for (const topology shape : {topology::peers, topology::star}) {
      const real_job job{3, parse_lane(lane), folder, threads};
      const std::vector<bool> right = job.on_each_rank([&](int rank) {
        node home = start_node(make_os_environment(), job.settings_for(rank), {.topology = shape});
        const auto sums_right = [&](const std::vector<int>& ranks) {
          std::vector<float> ones(1'000'000, 1);
          group{home, {.ranks = ranks}}.allreduce(ones);
          return std::ranges::count(ones, static_cast<float>(ranks.size())) == std::ssize(ones);
        };
        const bool with_all = sums_right({0, 1, 2});
        if (rank < 2) {
          home.barrier();  // It returns when rank 2 has left.
        }
        return with_all && (rank == 2 || sums_right({0, 1}));
      });
      BOOST_TEST(right == std::vector(3, true));
    }
  }
}

BOOST_AUTO_TEST_CASE(there_is_no_falling_back_to_plain_text) {
  const real_job encrypted{1, lane_choice::automatic, folder};
  job_settings member = encrypted.settings_for(0);
  member.tls.clear();
  CHECK_THROWS("the other end uses TLS certificates, and this one does not",
               start_node(make_os_environment(), member));
  const real_job plain{1};
  member = plain.settings_for(0);
  member.tls = folder;
  CHECK_THROWS("this end uses TLS certificates, and the other does not",
               start_node(make_os_environment(), member));
}

BOOST_AUTO_TEST_CASE(a_link_is_encrypted_unless_both_ends_see_loopback_or_both_allow_plain_text) {
  for (const int sights : {0, 1, 2, 3}) {
    for (const bool plain_text : {false, true}) {
      const job_settings job{.secret = "a secret", .plain_text = plain_text};
      narrow_wire wire{.near_sees_loopback = sights % 2 == 1, .far_sees_loopback = sights >= 2};
      BOOST_TEST_REQUIRE(shake_hands(job, job, wire.near, wire.far));
      BOOST_TEST(is_readable(wire) == (plain_text || sights == 3));
    }
  }
  const job_settings usual{.secret = "a secret"};
  narrow_wire one_sided;
  CHECK_THROWS("the other end asks for plain text, and this one does not",
               shake_hands(usual, {.secret = "a secret", .plain_text = true}, one_sided.near, one_sided.far));
  narrow_wire guessed;
  CHECK_THROWS("TLS: binder does not verify",
               shake_hands({.secret = "a guess"}, usual, guessed.near, guessed.far));
}

BOOST_AUTO_TEST_CASE(a_forged_greeting_cannot_turn_encryption_off) {
  constexpr std::size_t terms = 8;
  const job_settings job{.secret = "a secret"};
  narrow_wire left;
  narrow_wire right;
  const auto relay = [&](int round) {
    if (byte_queue& greeting = round == 0 ? right.back : left.there; round < 2) {
      greeting.at(terms) = {};
    }
    pass_on(*right.near, *left.far, 900);
    pass_on(*left.far, *right.near, 900);
  };
  CHECK_THROWS("does not know the job's secret", shake_hands(job, job, left.near, right.far, relay));
  BOOST_TEST((dynamic_cast<tls_stream*>(left.near.get()) != nullptr &&
              dynamic_cast<tls_stream*>(right.far.get()) != nullptr));
}

BOOST_AUTO_TEST_CASE(a_certificate_cannot_stand_in_for_the_shared_key) {
  narrow_wire wire;
  const auto dialler = tls_context::keyed_by("a secret").wrap(std::move(wire.near), link_role::dialler);
  const auto impostor = tls_context{folder}.wrap(std::move(wire.far), link_role::acceptor);
  CHECK_THROWS("its TLS certificate is refused", [&] {
    for (int round = 0; round < 20; ++round) {
      dialler->establish().value();
      impostor->establish().value();
    }
  }());
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace troupe::test
