// The whole public API.
#pragma once

#include "burnish/benchmark.h"
#include "burnish/calibration.h"
#include "burnish/compare.h"
#include "burnish/diff.h"
#include "burnish/doctor.h"
#include "burnish/engine.h"
#include "burnish/error.h"
#include "burnish/inspect.h"
#include "burnish/network.h"
#include "burnish/optimize.h"
#include "burnish/options.h"
#include "burnish/plugin.h"
#include "burnish/profile.h"
#include "burnish/report.h"
#include "burnish/tensor.h"
#include "burnish/tensor_file.h"
