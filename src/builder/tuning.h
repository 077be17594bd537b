// The cache part of an engine, which is also all that a timing cache holds.
#pragma once

#include <map>
#include <string>

#include "backend/backend.h"

namespace burnish::builder {

/// The tactic that won on one problem.
struct Record {
  std::string device;  ///< Backend::fingerprint.
  std::string tactic;
  double microseconds = 0;  ///< 0 if it had no rival.
  backend::SearchOptions search;
  /// The problem's kind, type and sizes, by which a later release knows it under another key.
  std::string outline{};
};

struct Tuning {
  /// By a digest of the problem, its sizes and the device.
  std::map<std::string, Record> records;
  std::map<std::string, backend::CodeCache::Code> code;
  /// By device: the versions that it was last tuned with.
  std::map<std::string, Facts> software{};

  /// The entries of `newer` win.
  void merge(const Tuning& newer) {
    for (const auto& [key, record] : newer.records) records[key] = record;
    for (const auto& [key, bytes] : newer.code) code[key] = bytes;
    for (const auto& [device, versions] : newer.software) software[device] = versions;
  }
};

/// What only a build asks of the tuner.
struct Guidance {
  /// As BuildOptions::reuse holds it, and the two options of the same names.
  Tuning earlier{};
  bool retune = true;
  int timing_repeats = 1;
  /// Whether a forced tactic that no layer can take is an error.
  bool insists_on_tactics = false;
};

}  // namespace burnish::builder
