# A project of its own, which finds an installed Burnish:
#   cmake -S examples -B build/examples-alone -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(burnish_examples LANGUAGES CXX)

if(NOT TARGET burnish::burnish)
  find_package(burnish 0.1 REQUIRED)
endif()

add_executable(build_and_run build_and_run.cpp)
target_link_libraries(build_and_run PRIVATE burnish::burnish)

add_executable(define_network define_network.cpp gate_plugin.cpp)
target_link_libraries(define_network PRIVATE burnish::burnish ${CMAKE_DL_LIBS})

# A plugin needs the headers alone.
add_library(gate_plugin MODULE gate_plugin.cpp)
target_include_directories(gate_plugin PRIVATE
  $<TARGET_PROPERTY:burnish::burnish,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(gate_plugin PRIVATE ${CMAKE_DL_LIBS})

set_target_properties(gate_plugin build_and_run define_network PROPERTIES
  CXX_STANDARD 17 INSTALL_RPATH "$ORIGIN/..")
