# What the Python wheel holds: the library and the command, in the package's folder native/.
set_property(TARGET lockstep PROPERTY VERSION) # A wheel cannot hold links.
set_property(TARGET lockstep PROPERTY SOVERSION)
install(TARGETS lockstep lockstep_command)

if(LOCKSTEP_VENDOR)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${Python_EXECUTABLE}]]
    [[${PROJECT_SOURCE_DIR}/tools/vendor_libraries.py]] [[${dependencies}]] \"\${CMAKE_INSTALL_PREFIX}\")")
endif()
