// Trains a small model with LibTorch, and saves or loads its state with torch::save and torch::load.
//
//   trainer KIND INPUT OUTPUT FIRST STEPS
//
// reads INPUT.model and INPUT.optim where they exist, runs steps FIRST to FIRST + STEPS, and writes
// OUTPUT.model and OUTPUT.optim. test_libtorch.py has the same model and batches in Python.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>
#include <torch/serialize.h>

#include <filesystem>
#include <iostream>

using namespace torch::optim;

struct Net : torch::nn::Module {
  torch::nn::Sequential body{torch::nn::Linear(4, 6), torch::nn::Tanh(), torch::nn::BatchNorm1d(6)};
  torch::nn::Linear head{torch::nn::LinearOptions(6, 2).bias(false)};
  torch::Tensor unused;
  Net() {
    unused = register_parameter("unused", torch::ones(3));
    register_module("body", body);
    register_module("head", head);
  }
};

std::unique_ptr<Optimizer> make(const std::string& kind, Net& net) {
  std::vector<torch::Tensor> rest{net.head->weight, net.unused};
  std::vector<OptimizerParamGroup> groups{net.body->parameters(), rest};
  if (kind == "SGD") return std::make_unique<SGD>(groups, SGDOptions(0.05).momentum(0.9).nesterov(true));
  if (kind == "Adam") return std::make_unique<Adam>(groups, AdamOptions(0.01).amsgrad(true).weight_decay(0.1));
  if (kind == "AdamW") return std::make_unique<AdamW>(groups, AdamWOptions(0.01).betas({0.8, 0.95}));
  if (kind == "Adagrad") return std::make_unique<Adagrad>(groups, AdagradOptions(0.05).lr_decay(0.01));
  if (kind == "RMSprop") return std::make_unique<RMSprop>(groups, RMSpropOptions(0.01).momentum(0.5).centered(true));
  return std::make_unique<LBFGS>(net.parameters(), LBFGSOptions(0.1).max_iter(4).history_size(2));
}

int main(int, char** argv) try {
  const std::string input = argv[2], output = argv[3];
  torch::manual_seed(0);
  auto net = std::make_shared<Net>();
  net->to(torch::kFloat64);
  auto optimizer = make(argv[1], *net);
  if (std::filesystem::exists(input + ".model")) {
    // `to` casts BatchNorm's counter too, and torch::load would take the saved integer's bits for a double.
    auto counter = net->named_buffers()["body.2.num_batches_tracked"];
    counter.set_data(counter.to(torch::kInt64));
    torch::load(net, input + ".model");
  }
  if (std::filesystem::exists(input + ".optim")) torch::load(*optimizer, input + ".optim");
  const int first = std::stoi(argv[4]);
  for (int step = first; step < first + std::stoi(argv[5]); ++step) {
    auto x = (torch::arange(32, torch::kFloat64).square() + step).sin().view({8, 4});
    optimizer->step([&] {
      optimizer->zero_grad();
      auto loss = (net->head(net->body->forward(x)) - x.narrow(1, 0, 2).cos()).square().mean();
      loss.backward();
      return loss;
    });
  }
  torch::save(net, output + ".model");
  torch::save(*optimizer, output + ".optim");
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
