// From trtexec's flags to an engine and its inputs.
#pragma once

#include "burnish/doctor.h"
#include "source.h"
#include "trtexec_flags.h"

namespace burnish::cli::trtexec {

/// Builds under each precision that is allowed, and keeps the fastest.
Engine build_fastest(const Flags& flags, const DeviceInfo& device);

/// Every input, from its file or else random.
Tensors make_inputs(const Flags& flags, const Engine& engine);

/// "FP16+INT8".
std::string precision_text(Precision precision, Quantization quantization);

}  // namespace burnish::cli::trtexec
