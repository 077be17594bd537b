// trtexec's summary, tables and JSON files. Each function does what the flags ask for.
#pragma once

#include "source.h"
#include "trtexec_flags.h"

namespace burnish::cli::trtexec {

void report_layers(const Flags& flags, const Engine& engine);
void report_times(const Flags& flags, const BenchmarkResult& result);
void report_outputs(const Flags& flags, const Engine& engine, const Tensors& inputs);
void report_profile(const Flags& flags, const RunProfile& profile);

}  // namespace burnish::cli::trtexec
