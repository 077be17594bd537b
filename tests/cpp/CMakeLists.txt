find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
if(NOT BURNISH_HAS_CUDA)
  # The others look into the CUDA backend, which they can do without a GPU.
  list(FILTER test_sources INCLUDE REGEX "/(concurrency|damaged|engine|readers)[^/]*$")
endif()
add_executable(burnish_tests ${test_sources})
# Each test file has a namespace of its own, so that they can be compiled several at a time.
set(harnesses ${test_sources})
list(FILTER harnesses EXCLUDE REGEX "_test.cpp$")
set_source_files_properties(${harnesses} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(burnish_tests PROPERTIES
  UNITY_BUILD ${BURNISH_BATCHES} UNITY_BUILD_BATCH_SIZE 6)
# The tests spend their time in the library, so optimizing them only slows the build.
target_compile_options(burnish_tests PRIVATE -O0)
target_include_directories(burnish_tests PRIVATE .)
target_compile_definitions(burnish_tests PRIVATE
  BURNISH_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data"
  BURNISH_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(burnish_tests PRIVATE
  burnish_objects GTest::gtest_main GTest::gmock rapidcheck burnish_warnings)
set_target_properties(burnish_tests PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")

install(TARGETS burnish_tests RUNTIME DESTINATION bin COMPONENT tests EXCLUDE_FROM_ALL)

if(BURNISH_SANITIZE MATCHES "fuzzer")
  add_executable(burnish_fuzz fuzz/entry.cpp readers.cpp)
  target_include_directories(burnish_fuzz PRIVATE .)
  target_link_libraries(burnish_fuzz PRIVATE burnish_objects burnish_warnings)
  target_link_options(burnish_fuzz PRIVATE -fsanitize=fuzzer)
endif()
