// Prints formulas and kernel bodies as CUDA C++. No name from the model appears in the text.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cuda/source.h"

namespace burnish::cuda {

class FormulaPrinter {
 public:
  explicit FormulaPrinter(const kernel::Problem& problem);

  /// An expression of type `Index`. An index variable goes by its own name, unless it is renamed.
  std::string operator()(Dim formula) const;
  void rename(Dim variable, std::string text) { renamed_[variable.name()] = std::move(text); }

  /// The slot's address, typed.
  std::string pointer(int slot) const;

  /// A kernel with this body, after the header, `Index`, `Params` and `declarations`.
  KernelSource kernel(const std::string& header, const std::string& declarations,
                      const std::string& attributes, const std::string& body,
                      std::vector<TensorMap> maps = {}) const;

 private:
  std::string atom_text(const Atom& atom) const;

  const kernel::Problem& problem_;
  Dims symbols_;
  std::map<std::string, std::string> renamed_;
};

/// A kernel in which each thread handles `width` neighbouring values of one variable, its lanes.
class BodyPrinter {
 public:
  /// The variable keeps its name, and now counts groups of lanes. With `trips`, values that vary
  /// over the inner domain are kept for each of that many trips, and else for the current one.
  BodyPrinter(const kernel::Problem& problem, FormulaPrinter& formulas, Dim variable, int width,
              int trips = 0);

  const kernel::Kernel& kernel() const { return kernel_; }
  bool is_inner(int i) const { return inner_[i]; }
  bool has_lanes(int i) const { return lanes_[i]; }
  /// Whether it loads a weight from a place that no activation decides.
  bool is_weight_load(int i) const;

  /// Its value in the current trip and lane.
  std::string value(int i) const;
  std::string declare(int i) const;
  /// Statements that set the value. For a reduction they set it to the identity.
  std::string compute(int i) const;
  /// Stores an array of lanes as the store instruction says.
  std::string store(int i, const std::string& lanes) const;
  std::string prefetch(int i) const;
  std::string for_lanes(const std::string& statement) const;

 private:
  std::string expression(const kernel::Instr& instr) const;
  std::string condition(const Dims& guards) const;
  /// The address of lane 0, if the lanes are one aligned run of memory under one condition.
  std::optional<std::string> packet_address(const kernel::Instr& instr) const;

  const kernel::Problem& problem_;
  FormulaPrinter& formulas_;
  kernel::Kernel kernel_;
  int width_;
  int trips_;
  Dim lane_;
  std::vector<bool> lanes_;
  std::vector<bool> inner_;
};

/// The type in which a kernel holds values of `dtype`.
std::string value_type(DType dtype);
/// The one that tells tensor cores and conversions what they are given.
std::string element_type(DType dtype);
std::string literal(DType dtype, Scalar value);
/// The greatest power of two, up to `most`, that divides `extent` at every size.
int widest_run(Dim extent, int most);

}  // namespace burnish::cuda
