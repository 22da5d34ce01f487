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

# An environment that `make` made goes with the checkout, so what is used of it is installed too, in
# lib/lockstep/. Any other libraries stay where they are.
get_filename_component(dnnl_folder ${DNNL_LIBRARY} DIRECTORY)
get_filename_component(environment ${dnnl_folder} DIRECTORY)
set(private ${CMAKE_INSTALL_LIBDIR}/lockstep)
set(outside_folders ${Libraries_LIBRARY_DIRS} ${Popt_LIBRARY_DIRS} ${dnnl_folder})
list(REMOVE_DUPLICATES outside_folders)
if(EXISTS ${environment}/conda-meta AND EXISTS ${environment}/installed)
  set(carries TRUE)
  list(REMOVE_ITEM outside_folders ${dnnl_folder})
  if(dnnl_folder IN_LIST Mpi_LIBRARY_DIRS)
    set(carries_mpi TRUE)
  endif()
endif()

# ---- How a program is compiled and linked ----

add_library(lockstep_mpi INTERFACE)
set_target_properties(lockstep_mpi PROPERTIES EXPORT_NAME mpi)
target_link_libraries(lockstep_mpi INTERFACE lockstep)
# Open MPI 4's header would bring in its C++ bindings, which need a library of their own.
target_compile_definitions(lockstep_mpi INTERFACE OMPI_SKIP_MPICXX)
if(carries_mpi)
  set(mpi_cflags "-I\${libdir}/lockstep/include/mpi")
  set(mpi_libs -lmpi)
  target_include_directories(lockstep_mpi INTERFACE $<INSTALL_INTERFACE:${private}/include/mpi>)
  target_link_libraries(lockstep_mpi INTERFACE
    $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${private}/lib/libmpi.so>)
else()
  list(JOIN Mpi_CFLAGS " " mpi_cflags)
  list(JOIN Mpi_LDFLAGS " " mpi_libs)
  target_include_directories(lockstep_mpi INTERFACE ${Mpi_INCLUDE_DIRS})
  target_link_libraries(lockstep_mpi INTERFACE ${Mpi_LINK_LIBRARIES})
endif()
string(APPEND mpi_cflags " -DOMPI_SKIP_MPICXX")

if(carries)
  # oneDNN needs the C++ library that came with it, so a C++ program must load that one too.
  set(carried_flags "-L\${libdir}/lockstep/lib -Wl,-rpath,\${libdir}/lockstep/lib")
  target_link_directories(lockstep INTERFACE $<INSTALL_INTERFACE:${private}/lib>)
endif()

list(TRANSFORM Libraries_LIBRARIES PREPEND -l OUTPUT_VARIABLE private_flags)
foreach(folder ${outside_folders})
  list(APPEND private_flags -L${folder} -Wl,-rpath,${folder})
endforeach()
list(JOIN private_flags " " private_flags)
string(APPEND private_flags " -ldnnl -fopenmp -lm")
file(RELATIVE_PATH pkgconfig_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/lockstep.pc.in ${generated}/lockstep.pc @ONLY)
configure_file(cmake/lockstep-mpi.pc.in ${generated}/lockstep-mpi.pc @ONLY)
write_basic_package_version_file(${generated}/LockstepConfigVersion.cmake COMPATIBILITY SameMinorVersion)

# ---- The files ----

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep)
set(root [[$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}]])
set(launcher ${root}/${CMAKE_INSTALL_BINDIR}/lockstep-mpirun)
# An earlier install's MPI must not be found in place of this one's.
install(CODE "file(REMOVE_RECURSE \"${root}/${private}\" \"${launcher}\")")
install(TARGETS lockstep_command)
install(TARGETS lockstep lockstep_mpi EXPORT Lockstep
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${private}/include)
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepConfig.cmake DESTINATION ${package})
install(FILES ${generated}/LockstepConfigVersion.cmake DESTINATION ${package})
install(FILES ${archive} TYPE LIB)
install(FILES ${generated}/lockstep.pc ${generated}/lockstep-mpi.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES ${generated}/lockstep.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES launch/completion.bash RENAME lockstep
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(DIRECTORY include/lockstep TYPE INCLUDE)
install(FILES ${DLPACK_INCLUDE_DIR}/dlpack/dlpack.h DESTINATION ${private}/include/dlpack)

if(NOT carries)
  return()
endif()
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
  [[${PROJECT_SOURCE_DIR}/tools/carry-libraries.sh]] [[${environment}]] \"${root}/${private}\"
  [[$<TARGET_FILE:lockstep_mpirun>]] [[$<TARGET_FILE:lockstep_command>]])")

# conda's own link flags put its folder in the search path, so that is replaced as a whole.
function(search_only_in target destination)
  set(folders ${ARGN} ${outside_folders})
  list(JOIN folders ":" path)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${folders}")
  install(CODE "file(RPATH_SET FILE \"${root}/${destination}/$<TARGET_FILE_NAME:${target}>\"
    NEW_RPATH [[${path}]])")
endfunction()
search_only_in(lockstep ${CMAKE_INSTALL_LIBDIR} "$ORIGIN/lockstep/lib")
search_only_in(lockstep_command ${CMAKE_INSTALL_BINDIR}
  "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}" "$ORIGIN/../${private}/lib")

if(carries_mpi)
  install(FILES ${environment}/include/mpi.h ${environment}/include/mpi_portable_platform.h
    DESTINATION ${private}/include/mpi)
  # Under its own name, it would hide the machine's mpirun.
  install(CODE "file(CREATE_LINK ../${private}/bin/mpirun \"${launcher}\" SYMBOLIC)")
endif()
