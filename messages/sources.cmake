troupe_sources(troupe messages
  PUBLIC array.hpp array_view.hpp device_name.hpp element_type.hpp error.hpp half.hpp message.hpp
  PRIVATE array.cpp array_interface.cpp array_view.cpp buffer_pool.cpp copy_bytes.cpp device_name.cpp dlpack.cpp
    element_type.cpp json.cpp message.cpp overlap.cpp spelling.cpp)
troupe_vectorise(messages/copy_bytes.cpp)

troupe_protos(troupe ${TROUPE_INCLUDE_DIR}
  troupe/messages/collectives.proto
  troupe/messages/device.proto
  troupe/messages/membership.proto
  troupe/messages/operator.proto
  troupe/messages/parameters.proto
  troupe/messages/recovery.proto
  troupe/messages/status.proto
  troupe/messages/training.proto
  troupe/messages/wire.proto)
