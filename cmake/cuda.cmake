# The CUDA backend needs only NVIDIA's headers to build. It loads the libraries at run time, and
# compiles its kernels then. This adds its sources to `sources`, or else the stand-in.
set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if its headers are found")
option(LOCKSTEP_SYSTEM_CUDA "Look for CUDA on the machine, and not only in .cuda/" ON)
set(cuda_search HINTS ${PROJECT_SOURCE_DIR}/.cuda)
if(LOCKSTEP_SYSTEM_CUDA)
  list(APPEND cuda_search $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
else()
  list(APPEND cuda_search NO_DEFAULT_PATH)
endif()
set(cuda_targets targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
set(cuda_includes "")
set(cuda_missing "")

# A header counts only if it has a line that matches.
macro(find_cuda_header header line)
  unset(folder)
  set(matches "")
  find_path(folder ${header} ${cuda_search} PATH_SUFFIXES include ${cuda_targets}/include NO_CACHE)
  if(folder)
    file(STRINGS ${folder}/${header} matches REGEX "${line}" LIMIT_COUNT 1)
  endif()
  if(matches)
    list(APPEND cuda_includes ${folder})
  else()
    list(APPEND cuda_missing ${header})
  endif()
endmacro()
find_cuda_header(cuda_runtime_api.h "define CUDART_VERSION +13")
find_cuda_header(cudnn_version.h "define CUDNN_MAJOR +9")
foreach(header crt/host_defines.h nvrtc.h cublasLt.h cudnn.h nccl.h)
  find_cuda_header(${header} "define")
endforeach()
unset(LOCKSTEP_CUDA_LIBRARY_DIR)
find_path(LOCKSTEP_CUDA_LIBRARY_DIR libcudart.so.13 ${cuda_search} PATH_SUFFIXES lib lib64 NO_CACHE)
if(NOT LOCKSTEP_CUDA_LIBRARY_DIR)
  list(APPEND cuda_missing libcudart.so.13)
endif()

# These two lists tell the Makefile whether to install .cuda/. A run finds libraries wherever the
# system does, but the tests open them all in one folder.
set(missing_to_run ${cuda_missing})
set(missing_to_test ${cuda_missing})
set(cuda_libraries libnvrtc.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2)
foreach(name ${cuda_libraries})
  unset(library)
  find_library(library ${name} ${cuda_search} PATH_SUFFIXES lib lib64 NO_CACHE)
  if(NOT library)
    list(APPEND missing_to_run ${name})
  endif()
endforeach()
foreach(name ${cuda_libraries} libnvrtc-builtins.so.13.0 stubs/libcuda.so)
  if(NOT EXISTS ${LOCKSTEP_CUDA_LIBRARY_DIR}/${name})
    list(APPEND missing_to_test ${name})
  endif()
endforeach()
file(WRITE ${PROJECT_BINARY_DIR}/cuda-missing-to-run "${missing_to_run}")
file(WRITE ${PROJECT_BINARY_DIR}/cuda-missing-to-test "${missing_to_test}")

if(cuda_missing AND LOCKSTEP_CUDA STREQUAL "ON")
  list(JOIN cuda_missing ", " names)
  message(FATAL_ERROR "The CUDA backend needs CUDA 13, cuDNN 9 and NCCL. Missing, or of another "
    "version: ${names}. Set CUDA_HOME, or run `make cuda`.")
endif()
if(cuda_missing OR NOT LOCKSTEP_CUDA)
  set(has_cuda FALSE)
  list(FILTER sources EXCLUDE REGEX "^(runtime/cuda|collectives/nccl|ops/cuda)/")
  list(APPEND sources ops/cuda/absent.c)
  return()
endif()

set(has_cuda TRUE)
list(REMOVE_DUPLICATES cuda_includes)
set(LOCKSTEP_CUDA_INCLUDE_DIR ${cuda_includes})
target_include_directories(lockstep_context SYSTEM INTERFACE ${cuda_includes})
target_compile_definitions(lockstep_context INTERFACE LK_CUDA_LIBRARY_FOLDER="${LOCKSTEP_CUDA_LIBRARY_DIR}")
target_link_libraries(lockstep_context INTERFACE ${CMAKE_DL_LIBS})

file(GLOB kernel_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ops/cuda/kernels/*h ops/shared/*.h)
list(APPEND kernel_files runtime/random.h runtime/truncate.h runtime/cuda/fault.h)
add_custom_command(
  OUTPUT ${generated}/kernel_files.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${kernel_files}"
    -DOUT=${generated}/kernel_files.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} cmake/embed.cmake
  VERBATIM)
set_source_files_properties(${generated}/kernel_files.c PROPERTIES COMPILE_OPTIONS -Wno-overlength-strings)
list(REMOVE_ITEM sources ops/cuda/absent.c)
list(APPEND sources ${generated}/kernel_files.c)

# The simulator and its tests are built only on request, as the target tests/cuda/all.
if(LOCKSTEP_TESTS)
  cmake_language(DEFER CALL set_property DIRECTORY tests/cuda PROPERTY EXCLUDE_FROM_ALL TRUE)
endif()
