add_library(gate_plugin MODULE gate_plugin.cpp)
target_include_directories(gate_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(gate_plugin PRIVATE ${CMAKE_DL_LIBS} burnish_warnings)

add_executable(build_and_run build_and_run.cpp)
target_link_libraries(build_and_run PRIVATE burnish::burnish burnish_warnings)

add_executable(define_network define_network.cpp gate_plugin.cpp)
target_link_libraries(define_network PRIVATE burnish::burnish ${CMAKE_DL_LIBS} burnish_warnings)

# C++17 checks that the public headers need no more.
set_target_properties(gate_plugin build_and_run define_network PROPERTIES
  CXX_STANDARD 17 INSTALL_RPATH "$ORIGIN/..")
