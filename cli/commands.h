// Each command. Those that check something return whether it passed.
#pragma once

#include <string>
#include <vector>

#include "arguments.h"

namespace burnish::cli {

void build_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void profile_command(const Arguments& arguments);
bool diff_command(const Arguments& arguments);
void report_command(const Arguments& arguments);
bool compare_command(const Arguments& arguments);
void inspect_command(const Arguments& arguments);
bool doctor_command(const Arguments& arguments);

/// Hands the process over to the Python package, since Ray is a Python library.
[[noreturn]] void serve_command(std::vector<std::string> words);

/// `program` is how it was called. It reports its own errors, and then throws them on.
void trtexec_command(const std::string& program, const std::vector<std::string>& words);

}  // namespace burnish::cli
