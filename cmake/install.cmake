# What `make install` puts in place, beside the command and the shared library.
include(CMakePackageConfigHelpers)

# One object, in which only the public names stay global, so that ours cannot clash with a program's.
set(archive ${PROJECT_BINARY_DIR}/lib/liblockstep.a)
add_custom_command(
  OUTPUT ${archive}
  COMMAND ${CMAKE_LINKER} -r -o lockstep.o ${objects}
  COMMAND ${CMAKE_OBJCOPY} --localize-hidden lockstep.o
  COMMAND ${CMAKE_AR} rcs ${archive} lockstep.o
  DEPENDS lockstep ${objects}
  COMMAND_EXPAND_LISTS VERBATIM)
add_custom_command(
  OUTPUT ${generated}/lockstep.1
  COMMAND lockstep_command --man-page > ${generated}/lockstep.1
  DEPENDS lockstep_command)
add_custom_target(lockstep_extras ALL DEPENDS ${archive} ${generated}/lockstep.1)

get_filename_component(dnnl_folder ${DNNL_LIBRARY} DIRECTORY)
set(private_flags -L${dnnl_folder} -Wl,-rpath,${dnnl_folder} -ldnnl ${Libraries_LDFLAGS} -fopenmp -lm)
list(JOIN private_flags " " private_flags)
file(RELATIVE_PATH pkgconfig_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/lockstep.pc.in ${generated}/lockstep.pc @ONLY)
write_basic_package_version_file(${generated}/LockstepConfigVersion.cmake COMPATIBILITY SameMinorVersion)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
install(TARGETS lockstep_command)
install(TARGETS lockstep EXPORT Lockstep INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepConfig.cmake DESTINATION ${package})
install(FILES ${generated}/LockstepConfigVersion.cmake DESTINATION ${package})
install(FILES ${archive} TYPE LIB)
install(FILES ${generated}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${generated}/lockstep.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES launch/completion.bash RENAME lockstep
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(DIRECTORY include/lockstep TYPE INCLUDE)
