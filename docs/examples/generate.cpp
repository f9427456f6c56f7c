// Streams 16 sampled token ids after a prompt of token ids:
//   generate [--dummy-weights] [--stages N] MODEL_FOLDER ID...

#include <tokenmill/engine.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  std::vector<std::string> arguments(argv + 1, argv + argc);
  tokenmill::EngineConfig config;
  if (!arguments.empty() && arguments[0] == "--dummy-weights") {
    config.load_format = tokenmill::LoadFormat::kDummy;
    arguments.erase(arguments.begin());
  }
  if (arguments.size() > 1 && arguments[0] == "--stages") {
    config.parallel.pipeline = std::stoi(arguments[1]);
    arguments.erase(arguments.begin(), arguments.begin() + 2);
  }
  if (arguments.size() < 2) {
    std::cerr << "usage: generate [--dummy-weights] [--stages N] MODEL_FOLDER ID...\n";
    return 2;
  }
  config.model = arguments[0];

  tokenmill::Request request = {.sampling = {.temperature = 0.8F, .top_p = 0.95F, .seed = 1},
                                .stop = {.max_tokens = 16},
                                .output = {.streaming = true}};
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    request.prompt.push_back(std::stoi(arguments[i]));
  }

  tokenmill::Engine engine(config);
  const tokenmill::RequestId id = engine.submit(request);
  for (bool finished = false; !finished;) {
    for (const tokenmill::Response& response : engine.await_responses(id)) {
      if (response.error) throw tokenmill::Error(*response.error);
      for (const tokenmill::ChoiceOutput& choice : response.choices) {
        for (const tokenmill::Token token : choice.tokens) std::cout << token << ' ' << std::flush;
      }
      finished = response.is_final;
    }
  }
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "generate: " << error.what() << '\n';
  return 1;
}
