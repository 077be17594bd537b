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
};

struct Tuning {
  /// By a digest of the problem, its sizes and the device.
  std::map<std::string, Record> records;
  std::map<std::string, backend::CodeCache::Code> code;

  /// The entries of `newer` win.
  void merge(const Tuning& newer) {
    for (const auto& [key, record] : newer.records) records[key] = record;
    for (const auto& [key, bytes] : newer.code) code[key] = bytes;
  }
};

}  // namespace burnish::builder
