# The simulated device: one library that stands in for five of NVIDIA's. simulator.h describes it.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(XxHash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(CMocka REQUIRED IMPORTED_TARGET cmocka)

# Compiled kernels are cached, so their key covers the files that are compiled with them.
set(prelude "")
foreach(name prelude.cuh entry.cuh hooks.h)
  file(SHA1 ${CMAKE_CURRENT_SOURCE_DIR}/${name} hash)
  string(APPEND prelude ${hash})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()

file(GLOB simulator_sources CONFIGURE_DEPENDS *.c)
add_library(simulator SHARED ${simulator_sources})
set_target_properties(simulator PROPERTIES C_VISIBILITY_PRESET default)
target_include_directories(simulator SYSTEM PUBLIC ${LOCKSTEP_CUDA_INCLUDE_DIR})
target_compile_definitions(simulator PRIVATE
  SIMULATOR_SOURCES="${CMAKE_CURRENT_SOURCE_DIR}"
  SIMULATOR_PRELUDE_HASH="${prelude}"
  SIMULATOR_SANITIZE=$<BOOL:${LOCKSTEP_SANITIZE}>
  SIMULATOR_TOOLKIT="${LOCKSTEP_CUDA_LIBRARY_DIR}")
target_link_libraries(simulator PRIVATE PkgConfig::XxHash Threads::Threads ${CMAKE_DL_LIBS} m)
# Never unloaded: the devices last as long as the process.
target_link_options(simulator PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-z,nodelete)

set(links ${PROJECT_BINARY_DIR}/simulator)
foreach(name libcudart.so.13 libnvrtc.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2)
  add_custom_command(TARGET simulator POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E make_directory ${links}
    COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:simulator> ${links}/${name}
    VERBATIM)
endforeach()

add_executable(test_simulator ../test_simulator.c)
target_compile_definitions(test_simulator PRIVATE
  REAL_CUDNN="${LOCKSTEP_CUDA_LIBRARY_DIR}/libcudnn.so.9"
  WORK_FOLDER="${CMAKE_CURRENT_BINARY_DIR}/self-test")
target_link_libraries(test_simulator PRIVATE simulator PkgConfig::CMocka Threads::Threads m)
add_test(NAME test_simulator COMMAND test_simulator)
set_tests_properties(test_simulator PROPERTIES LABELS cuda)
