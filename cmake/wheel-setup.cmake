# pip builds in a fresh clone, so the wheel's build installs the dependencies by itself.
set(LOCKSTEP_MPI "" CACHE PATH "The prefix of a site's Open MPI, to use and not to carry conda-forge's")
set(CMAKE_INSTALL_LIBDIR lib)
set(environment .deps)
if(LOCKSTEP_MPI)
  set(environment .deps-no-mpi)
  set(PKG_CONFIG_ARGN --dont-define-prefix)
endif()

if(NOT EXISTS ${PROJECT_SOURCE_DIR}/${environment}/installed)
  execute_process(COMMAND make ${environment}/installed
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
endif()
list(PREPEND CMAKE_PREFIX_PATH ${PROJECT_SOURCE_DIR}/${environment} ${LOCKSTEP_MPI})
find_package(Python REQUIRED)
