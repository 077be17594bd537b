execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG QUIET)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python package needs nanobind. Run `pip install nanobind`, or build "
    "without the package by passing -DBURNISH_PYTHON=OFF.")
endif()

nanobind_add_module(_core NB_DOMAIN burnish NB_SUPPRESS_WARNINGS
  array.cpp module.cpp network.cpp quantization.cpp torch_call.cpp)
target_link_libraries(_core PRIVATE burnish burnish_warnings)

if(SKBUILD)
  set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS _core LIBRARY DESTINATION burnish)
  return()
endif()

set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/../../..")
set(package lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages/burnish)
install(TARGETS _core LIBRARY DESTINATION ${package})
install(DIRECTORY burnish/ DESTINATION ${package} PATTERN __pycache__ EXCLUDE)

# The entry point lets torch.compile(backend="burnish") work in a program that never imports burnish.
set(metadata ${CMAKE_CURRENT_BINARY_DIR}/dist-info)
file(WRITE ${metadata}/METADATA
  "Metadata-Version: 2.1\nName: burnish\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/INSTALLER "cmake\n")
file(WRITE ${metadata}/entry_points.txt
  "[torch_dynamo_backends]\nburnish = burnish._dynamo_backend:backend\n")
install(DIRECTORY ${metadata}/ DESTINATION ${package}-${PROJECT_VERSION}.dist-info)
