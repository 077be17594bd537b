execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN burnish NB_SUPPRESS_WARNINGS array.cpp module.cpp network.cpp)
target_link_libraries(_core PRIVATE burnish burnish_warnings)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../../..")

set(package lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages/burnish)
install(TARGETS _core LIBRARY DESTINATION ${package})
install(DIRECTORY burnish/ DESTINATION ${package} PATTERN __pycache__ EXCLUDE)
