pkg_check_modules(CMocka REQUIRED IMPORTED_TARGET cmocka)
find_program(MPIRUN mpirun REQUIRED)

# Tests see the library's insides, so they link its objects and not the shared library.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources} ${objects})
target_link_libraries(test_support PUBLIC lockstep_context PkgConfig::CMocka)
target_compile_definitions(test_support PUBLIC
  LOCKSTEP_COMMAND="$<TARGET_FILE:lockstep_command>"
  MPIRUN="${MPIRUN}"
  FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_dependencies(test_support lockstep_command)

function(add_lockstep_test name program)
  add_test(NAME ${name} COMMAND ${program})
  # UCX, which Open MPI loads, takes a third of a second to hook the memory of each process.
  # With both of these set, the command also need not start itself again: see launch/early.c.
  set(environment UCX_MEM_EVENTS=no GOMP_SPINCOUNT=5000 ${ARGN})
  if(LOCKSTEP_SANITIZE)
    list(APPEND environment ASAN_OPTIONS=allocator_may_return_null=1)
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(source ${programs})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  set(command ${name})
  if(name STREQUAL "test_hosts")
    set(command ${CMAKE_CURRENT_SOURCE_DIR}/hosts.sh 4 $<TARGET_FILE:test_hosts>)
  endif()
  add_lockstep_test(${name} "${command}" CUDA_VISIBLE_DEVICES=-1)
endforeach()
set_tests_properties(test_hosts PROPERTIES SKIP_RETURN_CODE 77)
target_sources(test_ops PRIVATE op_cases.c)
file(GLOB onnx_cases CONFIGURE_DEPENDS onnx_cases/*.c)
target_sources(test_onnx_ops PRIVATE ${onnx_cases})
target_sources(test_readers PRIVATE fuzz/readers.c)

add_executable(op_reference ../tools/op_reference.c ../tools/op_summaries.c op_cases.c)
target_link_libraries(op_reference PRIVATE test_support)
add_test(NAME op_reference_is_current COMMAND op_reference --check ${PROJECT_SOURCE_DIR}/docs/ops.md)

add_executable(cluster_cost ../bench/cluster_cost.c ../bench/delay_line.c)
target_link_libraries(cluster_cost PRIVATE test_support)
add_executable(frontend_steps ../bench/frontend_steps.c)
target_link_libraries(frontend_steps PRIVATE lockstep)

if(LOCKSTEP_SANITIZE_THREADS)
  add_lockstep_test(test_ranks_apart test_ranks CUDA_VISIBLE_DEVICES=-1
    CMOCKA_TEST_FILTER=processes_that_share_no_memory_agree)
endif()

# Faults are injected by wrapping our calls to the C library.
target_sources(test_disk_faults PRIVATE faults/disk.c)
foreach(call fopen fwrite fflush fclose fsync ftruncate rename mkdir remove)
  target_link_options(test_disk_faults PRIVATE LINKER:--wrap=${call})
endforeach()
foreach(call malloc calloc realloc mmap munmap fsync)
  target_link_options(test_allocations PRIVATE LINKER:--wrap=${call})
endforeach()

if(LOCKSTEP_FUZZ)
  add_executable(fuzz_reader fuzz/entry.c fuzz/readers.c ${objects})
  target_link_libraries(fuzz_reader PRIVATE lockstep_context -fsanitize=fuzzer)
endif()

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_executable(test_amx test_random_kernels.c amx_emulator.c)
  target_link_libraries(test_amx PRIVATE test_support)
  target_link_options(test_amx PRIVATE LINKER:--wrap=lk_cpu_has_amx)
  foreach(family product attention convolution)
    add_lockstep_test(test_amx_${family} test_amx CMOCKA_TEST_FILTER=*${family})
    set_tests_properties(test_amx_${family} PROPERTIES SKIP_RETURN_CODE 77)
  endforeach()
  add_executable(peak ../bench/peak.c)
  # A limit on the instruction set is tested only where the processor has more.
  file(STRINGS /proc/cpuinfo cpu_flags REGEX "^flags" LIMIT_COUNT 1)
  function(add_limited_test name program limit next_flag)
    if(cpu_flags MATCHES " ${next_flag}")
      add_lockstep_test(${name}_${limit} ${program} ONEDNN_MAX_CPU_ISA=${limit} ${ARGN})
    endif()
  endfunction()
  set(convolutions CMOCKA_TEST_FILTER=*three_by_three)
  add_limited_test(test_ops test_ops SSE41 avx)
  add_limited_test(test_ops test_ops AVX2 avx512f)
  add_limited_test(test_ops test_ops AVX512_CORE avx512_vnni)
  add_limited_test(test_random_convolutions test_random_kernels SSE41 avx ${convolutions})
  add_limited_test(test_random_convolutions test_random_kernels AVX2 avx512f ${convolutions})
  add_limited_test(test_random_kernels test_random_kernels AVX512_CORE_BF16 amx_bf16)
endif()

add_test(NAME two_towers
  COMMAND sh -c "rm -rf two_towers.run && $<TARGET_FILE:two_towers> two_towers.run")
set_tests_properties(two_towers PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=-1
  PASS_REGULAR_EXPRESSION "after training: 0\\.9" FAIL_REGULAR_EXPRESSION "Sanitizer")

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME installed_command_starts COMMAND ${prefix}/${CMAKE_INSTALL_BINDIR}/lockstep --version)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(installed_command_starts PROPERTIES FIXTURES_REQUIRED installed)
if(NOT LOCKSTEP_SANITIZE)
  add_test(NAME installed_library_links
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${prefix} ${CMAKE_INSTALL_LIBDIR}
      ${PROJECT_SOURCE_DIR} ${CMAKE_COMMAND} ${CMAKE_MAKE_PROGRAM} ${PKG_CONFIG_EXECUTABLE} ${CMAKE_C_COMPILER}
      ${MPIRUN})
  add_test(NAME install_needs_only_libc
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/only_libc.sh ${prefix} $<TARGET_FILE:fashion_net>)
  set_tests_properties(install_needs_only_libc PROPERTIES SKIP_RETURN_CODE 77)
  set_tests_properties(installed_library_links install_needs_only_libc
    PROPERTIES FIXTURES_REQUIRED installed)
endif()

if(has_cuda)
  add_subdirectory(cuda)
endif()
