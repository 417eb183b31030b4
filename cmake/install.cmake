# What `cmake --install` and the Debian package hold.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/troupe)

install(TARGETS troupe EXPORT troupe)
foreach(name IN ITEMS messages kernels runtime actors layers testing)
  set_target_properties(troupe_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS troupe_${name} EXPORT troupe FILE_SET HEADERS)
endforeach()
install(TARGETS troupe_command)
foreach(name IN ITEMS actor_address operator)
  install(FILES messages/${name}.proto ${TROUPE_GENERATED_DIR}/troupe/messages/${name}.pb.h
    DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/troupe/messages)
endforeach()
install(FILES README.md CHANGELOG.md CONTRIBUTING.md LICENSE TYPE DOC)
# The examples' own CMakeLists.txt works only in the source tree.
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE REGEX "/examples/CMakeLists.txt$" EXCLUDE)
install(FILES cli/train/default_model.txtpb DESTINATION ${CMAKE_INSTALL_DOCDIR}/cli/train)
install(FILES messages/operator.proto DESTINATION ${CMAKE_INSTALL_DOCDIR}/messages)

# With the CUDA runtime beside it, which NVIDIA allows, the library links where there is no toolkit.
if(TROUPE_CUDA_PTX)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  file(REAL_PATH ${cudart} cudart)
  install(FILES ${cudart} DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME libtroupe_cudart.a)
  target_link_libraries(troupe_kernels
    INTERFACE $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}/libtroupe_cudart.a>)
endif()

install(EXPORT troupe NAMESPACE troupe:: FILE troupe-targets.cmake DESTINATION ${package_folder})
configure_package_config_file(cmake/troupe-config.cmake.in troupe-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(troupe-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/troupe-config.cmake ${PROJECT_BINARY_DIR}/troupe-config-version.cmake
  cmake/dependencies.cmake cmake/protos.cmake DESTINATION ${package_folder})

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Troupe maintainers" CACHE STRING "The Debian package's Maintainer")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The troupe command, and the C++ libraries with their headers and CMake package.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# What dependencies.cmake finds.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libabsl-dev, libcaf-dev, libdnnl-dev, libfmt-dev, libhwy-dev, libprotobuf-dev, \
libssl-dev, libxxhash-dev, prometheus-cpp-dev, protobuf-compiler")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "cmake, dataset-fashion-mnist, g++, libboost-test-dev")
include(CPack)
