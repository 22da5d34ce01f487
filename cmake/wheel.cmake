# What the Python wheel holds in its folder native/: the library, the command, and all that they load.
set_property(TARGET lockstep PROPERTY VERSION) # A wheel cannot hold links.
set_property(TARGET lockstep PROPERTY SOVERSION)
install(TARGETS lockstep lockstep_command)

set(site_folders "")
if(LOCKSTEP_MPI)
  list(JOIN Mpi_LIBRARY_DIRS ":" site_folders)
  file(WRITE ${generated}/mpirun "#!/bin/sh\nexec '${LOCKSTEP_MPI}/bin/mpirun' \"$@\"\n")
  install(PROGRAMS ${generated}/mpirun TYPE BIN)
endif()
install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${Python_EXECUTABLE}]]
  [[${PROJECT_SOURCE_DIR}/tools/vendor_libraries.py]] [[${PROJECT_SOURCE_DIR}/${environment}]]
  \"\${CMAKE_INSTALL_PREFIX}\" [[$<TARGET_FILE:lockstep_mpirun>]] ${site_folders})")
