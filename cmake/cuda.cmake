# The CUDA backend needs only NVIDIA's headers to build. It loads the libraries at run time, and
# compiles its kernels then. This adds its sources to `sources`, or else the stand-in.
set(LOCKSTEP_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if its headers are found")
set(cuda_roots ${PROJECT_SOURCE_DIR}/.cuda $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
set(cuda_targets targets/${CMAKE_SYSTEM_PROCESSOR}-linux)
set(cuda_includes "")
set(cuda_missing "")
foreach(header cuda_runtime_api.h crt/host_defines.h nvrtc.h cublasLt.h cudnn.h nccl.h)
  unset(folder)
  find_path(folder ${header} HINTS ${cuda_roots} PATH_SUFFIXES include ${cuda_targets}/include NO_CACHE)
  if(folder)
    list(APPEND cuda_includes ${folder})
  else()
    list(APPEND cuda_missing ${header})
  endif()
endforeach()
unset(LOCKSTEP_CUDA_LIBRARY_DIR)
find_path(LOCKSTEP_CUDA_LIBRARY_DIR libcudart.so.13 HINTS ${cuda_roots} PATH_SUFFIXES lib lib64 NO_CACHE)
if(NOT LOCKSTEP_CUDA_LIBRARY_DIR)
  list(APPEND cuda_missing libcudart.so.13)
endif()

if(cuda_missing AND LOCKSTEP_CUDA STREQUAL "ON")
  message(FATAL_ERROR "The CUDA backend needs ${cuda_missing}. Set CUDA_HOME, or run `make cuda`.")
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
