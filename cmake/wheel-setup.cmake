# pip builds in a fresh clone, so the wheel's build installs the dependencies by itself.
option(LOCKSTEP_VENDOR "Put conda-forge's libraries and mpirun in the wheel, and do not use the machine's" ON)
set(CMAKE_INSTALL_LIBDIR lib)
if(NOT LOCKSTEP_VENDOR)
  return()
endif()

set(dependencies ${PROJECT_SOURCE_DIR}/.deps)
if(NOT EXISTS ${dependencies}/installed)
  execute_process(COMMAND tools/make-environment.sh environment.yml .deps
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
  file(TOUCH ${dependencies}/installed)
endif()
list(PREPEND CMAKE_PREFIX_PATH ${dependencies})
find_package(Python REQUIRED)
