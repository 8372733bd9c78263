include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moeq)
install(TARGETS moeq EXPORT moeq)
install(DIRECTORY include/moeq DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT moeq NAMESPACE moeq:: FILE moeqConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(moeqConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/moeqConfigVersion.cmake DESTINATION ${package_dir})

# Relative to the file itself, so that it holds for any --prefix.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/moeq.pc.in moeq.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/moeq.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
