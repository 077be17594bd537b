find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(burnish_tests ${test_sources})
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
