// Scores a model or a run from C++, with the handles in smart pointers.
//
// usage: [mpirun -np N] score MODEL DATA
#include <lockstep/lockstep.h>

#include <iostream>
#include <memory>
#include <stdexcept>

namespace {

void check(lk_status status) {
  if (status != LK_OK) throw std::runtime_error(lk_error_message());
}

template <typename Handle, typename Create> auto own(Create create, void (*destroy)(Handle *)) {
  Handle *handle = nullptr;
  check(create(&handle));
  return std::unique_ptr<Handle, void (*)(Handle *)>(handle, destroy);
}

} // namespace

int main(int argc, char **argv) try {
  if (argc != 3) return 2;
  auto world = own(lk_world_create, lk_world_destroy);
  auto load = [&](lk_graph **out) { return lk_graph_load_on_all(world.get(), argv[1], out); };
  auto model = own(load, lk_graph_destroy);
  auto data = own(lk_data_create, lk_data_destroy);
  check(lk_world_agree(world.get(), lk_data_add(data.get(), argv[2])));
  lk_evaluation score{};
  check(lk_evaluate(world.get(), model.get(), data.get(), nullptr, &score));
  if (lk_world_rank(world.get()) == 0)
    std::cout << score.samples << " samples, loss " << score.loss << '\n';
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
