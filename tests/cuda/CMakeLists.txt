# The CUDA backend's checks that need no GPU. They all carry the label `cuda`.
add_subdirectory(simulator)

set(work ${CMAKE_CURRENT_BINARY_DIR}/work)
set(simulated
  LOCKSTEP_TEST_DEVICE=cuda LOCKSTEP_CUDA_LIBRARIES=${PROJECT_BINARY_DIR}/simulator
  SIMULATOR_FOLDER=${work} XDG_CACHE_HOME=${work}/cache)

foreach(name parity faults workloads architectures)
  add_executable(test_cuda_${name} test_${name}.c)
  target_link_libraries(test_cuda_${name} PRIVATE test_support)
endforeach()

function(add_simulated_test name program)
  add_lockstep_test(${name} ${program} ${simulated} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS cuda FIXTURES_SETUP programs)
endfunction()

foreach(name ops passes attention chunks random_graphs worked_examples quantize training sync_batch_norm saving ragged mixing recompute feeding custom_ops tables)
  add_simulated_test(test_cuda_${name} test_${name})
endforeach()
add_simulated_test(test_cuda_parity test_cuda_parity)
add_simulated_test(test_cuda_faults test_cuda_faults)
add_simulated_test(test_cuda_workloads test_cuda_workloads
  SIMULATOR_REAL_CUDNN=${LOCKSTEP_CUDA_LIBRARY_DIR}/libcudnn.so.9 SIMULATOR_MULTIPROCESSORS=132
  LSAN_OPTIONS=detect_leaks=0)

# The real NVRTC compiles every program that the tests above have loaded. It keeps memory for good.
add_lockstep_test(test_cuda_architectures test_cuda_architectures
  SIMULATOR_FOLDER=${work} LSAN_OPTIONS=detect_leaks=0)
set_tests_properties(test_cuda_architectures PROPERTIES LABELS cuda FIXTURES_REQUIRED programs)
