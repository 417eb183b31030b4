troupe_sources(troupe runtime
  PUBLIC
    actor.hpp actor_context.hpp directory.hpp disk.hpp future.hpp future_state.hpp interface.hpp latest.hpp node.hpp
    supervision.hpp time.hpp
  PRIVATE
    event_loop.cpp future_state.cpp interruption.cpp node.cpp node_core.cpp node_joining.cpp node_leaving.cpp
    caf/caf_host.cpp caf/channel.cpp caf/stream_scribe.cpp
    lanes/framing.cpp lanes/segment_exchange.cpp lanes/shm_lane.cpp lanes/tcp_lane.cpp
    links/handshake.cpp links/link.cpp links/link_table.cpp links/parcel.cpp links/pulses.cpp links/tls.cpp
    membership/agent.cpp membership/host_list.cpp membership/membership.cpp membership/roster.cpp
    messaging/actor.cpp messaging/latest.cpp messaging/local_actor.cpp messaging/names.cpp messaging/relay.cpp
    messaging/router.cpp messaging/router_peers.cpp messaging/supervisor.cpp
    os/local_socket.cpp os/os_disk.cpp os/os_environment.cpp os/own_sockets.cpp os/poller.cpp os/processors.cpp
    os/segment.cpp os/shared_memory.cpp os/tcp.cpp os/termination.cpp
    settings/schedulers.cpp settings/secret.cpp settings/settings.cpp
    watch/diagnosis.cpp watch/http_endpoint.cpp watch/log.cpp watch/metrics.cpp watch/node_status.cpp watch/observer.cpp
    watch/timeline.cpp watch/timeline_file.cpp)

# g++ 12 sees an overflow in the string concatenation of CAF's add_message_type, where there is none.
set_source_files_properties(runtime/caf/channel.cpp PROPERTIES COMPILE_OPTIONS "-Wno-array-bounds;-Wno-stringop-overflow")

add_library(troupe_testing STATIC)
add_library(troupe::testing ALIAS troupe_testing)
troupe_compile_options(troupe_testing)
target_link_libraries(troupe_testing PUBLIC troupe)
troupe_sources(troupe_testing runtime/testing
  PUBLIC actor_kit.hpp boost_fixture.hpp cluster.hpp failure.hpp
  PRIVATE
    actor_kit.cpp cluster.cpp random_faults.cpp simulation.cpp trace.cpp virtual_disk.cpp virtual_network.cpp world.cpp)
