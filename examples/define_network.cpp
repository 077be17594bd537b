// Defines a network node by node and runs it. One node is from gate_plugin.cpp, which is linked in.
#include <burnish/burnish.h>

#include <array>
#include <iostream>

int main(int argc, char** argv) {
  using burnish::DType;
  try {
    burnish::register_plugin(*burnish_plugin());

    // The network borrows its weights, so they must outlive it and its engines.
    static const std::array<float, 8> weights{1, 0, 0, 1, 1, 1, 1, -1};

    burnish::Network network(/*opset=*/23);
    const auto x = network.add_input("x", DType::float32, {"batch", 2});
    const auto w =
        network.add_constant(burnish::Tensor(DType::float32, {4, 2}, weights.data(), {}));
    const auto hidden = network.add_node("Gemm", {x, w}, {{"transB", 1}}, "hidden");
    network.add_output("y", network.add_node("com.example.Gate", {hidden}, {{"slope", 0.5}}));

    burnish::BuildOptions options;
    if (argc > 1) options.device = argv[1];
    const burnish::Engine engine = burnish::build(network, options);

    std::array<float, 4> rows{1, 2, 4, 3};
    const burnish::Tensor y = engine.run({{"x", {rows.data(), DType::float32, {2, 2}}}}).at("y");
    std::cout << "y: " << burnish::to_string(y.shape()) << " =";
    for (std::int64_t i = 0; i < y.size(); ++i) std::cout << ' ' << y.data<float>()[i];
    std::cout << '\n';
  } catch (const burnish::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
