#include <troupe/messages/message.hpp>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message_lite.h>

namespace troupe {

std::string detail::to_bytes(const google::protobuf::MessageLite& body) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream sink{&bytes};
    google::protobuf::io::CodedOutputStream coder{&sink};
    coder.SetSerializationDeterministic(true);
    body.SerializeToCodedStream(&coder);
  }
  return bytes;
}

}  // namespace troupe
