// Builds an engine from an ONNX file, saves it, loads it again and runs it on random inputs.
#include <burnish/burnish.h>

#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: build_and_run MODEL.onnx MODEL.engine\n";
    return 2;
  }
  try {
    burnish::BuildOptions options;
    options.progress = burnish::console_progress();
    burnish::build(burnish::Network::from_onnx(argv[1]), options).save(argv[2]);

    const burnish::Engine engine = burnish::Engine::load(argv[2]);
    const burnish::Profile profile = engine.profiles().front();
    burnish::Context context = engine.create_context();
    std::vector<burnish::Tensor> inputs;  // Bound memory must outlive the run.
    for (const burnish::TensorInfo& input : engine.inputs()) {
      inputs.push_back(burnish::random_tensor(input.dtype, profile.at(input.name).opt));
      context.bind(input.name, inputs.back().view());
    }
    context.enqueue();
    context.synchronize();

    for (const burnish::TensorInfo& output : engine.outputs()) {
      const burnish::TensorView result = context.output(output.name);
      std::cout << output.name << ": " << burnish::to_string(result.shape) << " on "
                << burnish::to_string(result.device) << '\n';
    }
  } catch (const burnish::Error& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
