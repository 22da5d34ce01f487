cmake_minimum_required(VERSION 3.25)
project(Lockstep VERSION 0.1.0 LANGUAGES C)

option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
option(LOCKSTEP_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(LOCKSTEP_FUZZ "Build the libFuzzer target; see the preset fuzz" OFF)
option(LOCKSTEP_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)
option(LOCKSTEP_TESTS "Build the tests and examples" ON)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
if(SKBUILD)
  include(cmake/wheel-setup.cmake)
endif()
include(GNUInstallDirs)
if(CMAKE_C_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(FATAL_ERROR "Lockstep needs a little-endian processor")
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(Libraries REQUIRED IMPORTED_TARGET
  ompi-c sleef libprotobuf-c jansson libxxhash zlib libzip libjpeg libpng)
pkg_check_modules(Mpi REQUIRED IMPORTED_TARGET ompi-c)
pkg_check_modules(Jansson REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(Popt REQUIRED IMPORTED_TARGET popt)
find_path(DNNL_INCLUDE_DIR dnnl.h REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
find_program(PROTOC protoc REQUIRED)
find_program(PROTOC_GEN_C protoc-gen-c REQUIRED)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes -Wvla
  -Wno-unused-parameter -Wno-missing-field-initializers)
if(LOCKSTEP_WERROR)
  add_compile_options(-Werror)
endif()
if(LOCKSTEP_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
elseif(LOCKSTEP_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
  # It cannot see OpenMP's barriers, so a kernel's parts run one after another.
  set_source_files_properties(ops/cpu/target.c PROPERTIES COMPILE_OPTIONS "-fno-openmp;-Wno-unknown-pragmas")
endif()
if(LOCKSTEP_SANITIZE OR LOCKSTEP_SANITIZE_THREADS)
  # A sanitizer's runtime loads the C++ library, and must find the one that oneDNN was built against.
  get_filename_component(dnnl_folder ${DNNL_LIBRARY} DIRECTORY)
  add_link_options(LINKER:-rpath,${dnnl_folder},--disable-new-dtags)
endif()

# What every part of the library is compiled and linked with.
set(generated ${PROJECT_BINARY_DIR}/generated)
add_library(lockstep_context INTERFACE)
target_include_directories(lockstep_context INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(lockstep_context SYSTEM INTERFACE ${generated} ${DNNL_INCLUDE_DIR}
  ${DLPACK_INCLUDE_DIR})
target_compile_definitions(lockstep_context INTERFACE LK_VERSION="${PROJECT_VERSION}")
target_compile_options(lockstep_context INTERFACE -fopenmp -fno-math-errno)
# By flag and not by path, so that oneDNN and our kernels load one and the same OpenMP runtime.
target_link_options(lockstep_context INTERFACE -fopenmp)
target_link_libraries(lockstep_context INTERFACE
  PkgConfig::Libraries ${DNNL_LIBRARY} Threads::Threads m)

foreach(proto onnx/schema.proto trainer/events.proto)
  get_filename_component(name ${proto} NAME_WE)
  get_filename_component(folder ${PROJECT_SOURCE_DIR}/${proto} DIRECTORY)
  add_custom_command(
    OUTPUT ${generated}/${name}.pb-c.c ${generated}/${name}.pb-c.h
    COMMAND ${CMAKE_COMMAND} -E make_directory ${generated}
    COMMAND ${PROTOC} --plugin=${PROTOC_GEN_C} --c_out=${generated} -I ${folder} ${name}.proto
    DEPENDS ${proto}
    VERBATIM)
  list(APPEND message_sources ${generated}/${name}.pb-c.c)
endforeach()
set_source_files_properties(${message_sources} PROPERTIES COMPILE_OPTIONS -w)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  runtime/*.c collectives/*.c ops/*.c executor/*.c checkpoint/*.c onnx/*.c data/*.c trainer/*.c)
file(GLOB vector_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ops/cpu/vector/*.c)
list(REMOVE_ITEM sources ${vector_sources})
include(cmake/cuda.cmake)
add_library(lockstep_objects OBJECT ${sources} ${message_sources})
target_link_libraries(lockstep_objects PRIVATE lockstep_context)
set(objects $<TARGET_OBJECTS:lockstep_objects>)

# The vector kernels are compiled once per instruction set, and one is chosen at run time.
macro(add_vector_build name)
  add_library(lockstep_${name} OBJECT ${vector_sources})
  target_link_libraries(lockstep_${name} PRIVATE lockstep_context)
  target_compile_definitions(lockstep_${name} PRIVATE LK_BUILD=${name})
  # A product's inner loop loses up to a tenth where it straddles one more cache line.
  target_compile_options(lockstep_${name} PRIVATE -ffp-contract=fast -falign-loops=64 ${ARGN})
  list(APPEND objects $<TARGET_OBJECTS:lockstep_${name}>)
endmacro()
# Hosts that each update a copy of the same weights must get the same bits, with or without FMA.
set_source_files_properties(ops/cpu/vector/update.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
add_vector_build(base)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_vector_build(avx2 -mavx2 -mfma)
  add_vector_build(avx512 ${avx512})
  add_vector_build(avx512bf16 ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
endif()

add_library(lockstep SHARED ${objects})
set_target_properties(lockstep PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_include_directories(lockstep INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(lockstep PRIVATE lockstep_context)

file(GLOB command_sources CONFIGURE_DEPENDS launch/*.c)
add_executable(lockstep_command ${command_sources})
# CMake leaves folders within the project, as .deps/ is, out of an installed program's search path.
set_target_properties(lockstep_command PROPERTIES OUTPUT_NAME lockstep
  INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR};${Popt_LIBRARY_DIRS};${Jansson_LIBRARY_DIRS}")
target_include_directories(lockstep_command PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(lockstep_command PRIVATE lockstep PkgConfig::Popt PkgConfig::Jansson m)

# It works only beside a carried Open MPI, and so is kept out of bin/.
add_executable(lockstep_mpirun launch/mpirun/main.c)
set_target_properties(lockstep_mpirun PROPERTIES OUTPUT_NAME mpirun
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
add_dependencies(lockstep_command lockstep_mpirun)

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()

if(LOCKSTEP_TESTS)
  foreach(example dlpack_tensors fashion_net own_autograd own_batches own_op train_onnx two_jobs two_towers)
    add_executable(${example} examples/${example}.c)
    target_link_libraries(${example} PRIVATE lockstep m)
  endforeach()
  target_include_directories(dlpack_tensors SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
  target_link_libraries(two_jobs PRIVATE PkgConfig::Mpi)
  enable_testing()
  add_subdirectory(tests)
endif()
