cmake_minimum_required(VERSION 3.25)
project(burnish VERSION 0.1.0 LANGUAGES CXX)

option(BURNISH_PYTHON "Build the Python package" ON)
option(BURNISH_TESTS "Build the C++ tests" OFF)
option(BURNISH_BATCHES "Compile several files at a time" ON)
option(BURNISH_WERROR "Treat compiler warnings as errors" OFF)
set(BURNISH_CUDA AUTO CACHE STRING "Support NVIDIA GPUs: ON, OFF, or AUTO if the headers are found")
set(BURNISH_SANITIZE "" CACHE STRING "What to pass to -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()
if(BURNISH_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS")
  if(BURNISH_SANITIZE STREQUAL "thread")
    # Its tests are short, and optimizing would take longer than they do.
    set(CMAKE_CXX_FLAGS_RELEASE "-O0 -gline-tables-only")
  endif()
  add_compile_options(-fsanitize=${BURNISH_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${BURNISH_SANITIZE})
endif()

add_library(burnish_warnings INTERFACE)
target_compile_options(burnish_warnings INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${BURNISH_WERROR}>:-Werror>
  # g++ 12 reports these inside std::string, std::vector and std::variant, where they do not apply.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized -Wno-array-bounds -Wno-stringop-overflow>)

include(cmake/dependencies.cmake)
include(cmake/batches.cmake)
include(cmake/cuda_headers.cmake)
include(cmake/embed.cmake)

set(generated ${PROJECT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/engine_generated.h
  COMMAND ${FLATC} --cpp --scoped-enums -o ${generated} ${PROJECT_SOURCE_DIR}/src/builder/engine.fbs
  DEPENDS src/builder/engine.fbs)
file(GLOB device_headers CONFIGURE_DEPENDS src/cuda/kernels/*.cuh)
burnish_embed(${generated}/device_headers.inc ${device_headers})
file(GLOB scripts CONFIGURE_DEPENDS src/analysis/embedded/*.*)
burnish_embed(${generated}/embedded.inc ${scripts})

# The tests link these objects to reach the internals. The library exports the public API alone.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cuda/absent.cpp$")
if(NOT BURNISH_HAS_CUDA)
  list(FILTER sources EXCLUDE REGEX "/src/cuda/[^/]*$")
  list(APPEND sources ${PROJECT_SOURCE_DIR}/src/cuda/absent.cpp)
  set_source_files_properties(src/backend/named_range.cpp PROPERTIES
    COMPILE_DEFINITIONS BURNISH_WITHOUT_CUDA)
endif()
add_library(burnish_objects OBJECT
  ${generated}/engine_generated.h ${generated}/device_headers.inc ${generated}/embedded.inc)
burnish_batch(burnish_objects ${sources})
target_include_directories(burnish_objects PUBLIC include src)
target_include_directories(burnish_objects SYSTEM
  PRIVATE ${generated} ${BURNISH_CUDA_INCLUDES} PUBLIC ${BURNISH_SYSTEM_INCLUDES})
target_link_libraries(burnish_objects
  PUBLIC fmt::fmt PkgConfig::highway Threads::Threads ZLIB::ZLIB ${CMAKE_DL_LIBS}
  PRIVATE burnish_warnings)
set_source_files_properties(src/api/engine.cpp PROPERTIES
  COMPILE_DEFINITIONS BURNISH_VERSION="${PROJECT_VERSION}")
# Three set macros for their headers. In a batch, g++ would take the last for a header, and warn.
set_source_files_properties(src/core/hash.cpp src/core/zip.cpp src/cpu/simd.cpp
  src/builder/calibrator.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(NOT BURNISH_SANITIZE)
  set_source_files_properties(src/cpu/simd.cpp PROPERTIES COMPILE_OPTIONS -O3)
endif()
# Conversions between types vectorize only if their unused branches may be computed.
set_source_files_properties(src/core/dtype.cpp src/core/saturate.cpp src/ir/quantized.cpp
  src/kernel/packed_weights.cpp src/quantize/histogram.cpp src/quantize/weights.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
# This file takes minutes to optimize and spends its time inside cuDNN.
set_source_files_properties(src/cuda/cudnn_graph.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_library(burnish SHARED)
add_library(burnish::burnish ALIAS burnish)
target_link_libraries(burnish PRIVATE burnish_objects)
target_include_directories(burnish PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(burnish INTERFACE cxx_std_17)
set_target_properties(burnish PROPERTIES INSTALL_RPATH "$ORIGIN")

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(burnish_cli ${cli_sources})
target_link_libraries(burnish_cli PRIVATE burnish fmt::fmt burnish_warnings)
target_include_directories(burnish_cli SYSTEM PRIVATE ${BURNISH_SYSTEM_INCLUDES})
set_target_properties(burnish_cli PROPERTIES OUTPUT_NAME burnish UNITY_BUILD ${BURNISH_BATCHES})
include(cmake/install.cmake)

if(BURNISH_PYTHON)
  add_subdirectory(python)
endif()
if(BURNISH_TESTS)
  add_subdirectory(tests/cpp)
endif()
if(BURNISH_TESTS AND BURNISH_PYTHON)
  add_subdirectory(examples)
  enable_language(C)
  add_library(probe_plugin MODULE tests/cpp/probe_plugin.c)
  target_include_directories(probe_plugin PRIVATE include)
  target_compile_options(probe_plugin PRIVATE -std=c99 -pedantic)
  target_link_libraries(probe_plugin PRIVATE burnish_warnings)
  add_library(hollow_driver MODULE tests/cpp/hollow_driver.c)
  # The Python tests look for these beside the installed library.
  install(TARGETS gate_plugin probe_plugin define_network hollow_driver
    DESTINATION lib/burnish-tests OPTIONAL)
  if(BURNISH_HAS_CUDA)
    add_library(nvtx_recorder MODULE tests/cpp/nvtx_recorder.c)
    target_include_directories(nvtx_recorder SYSTEM PRIVATE ${BURNISH_CUDA_INCLUDES})
    install(TARGETS nvtx_recorder DESTINATION lib/burnish-tests OPTIONAL)
  endif()
endif()
