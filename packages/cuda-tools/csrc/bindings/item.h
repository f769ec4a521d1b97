// One tensor's share of an optimizer's step.
#pragma once

#include "bindings/call.h"

namespace cuda_tools {

// The checked parts of a cuda_tools.Item.
struct Item {
  Tensor target, gradient;
  nb::object state;
  uint64_t stream;
  int64_t step;  // the one being taken, counted from 1

  Item(const Call& call, nb::handle item, const nb::str& step_key)
      : target(call.tensor(nb::object(item[0]), "the weight")),
        gradient(call.tensor(nb::object(item[1]), "the gradient")),
        state(item[2]),
        stream(read<uint64_t>(item[3], "a stream")),
        step(read<int64_t>(state[step_key], "step")) {
    if (!gradient.same_shape(target)) {
      require(false, "a gradient of shape ", gradient.shape(), " does not fit its weight of shape ",
              target.shape());
    }
    require(step >= 0 && step < INT64_MAX, "the step count must not be negative, but is ", step);
    ++step;
  }
};

// A key of the state, made once per call, as making and hashing a string costs more than a lookup.
struct Key {
  nb::str key;
  const char* name;

  explicit Key(nb::str text) : key(std::move(text)), name(key.c_str()) {}
  explicit Key(const char* text) : Key(nb::str(text)) {}

  Tensor in(const Call& call, const Item& item) const {
    return call.tensor(nb::object(item.state[key]), name);
  }
};

}  // namespace cuda_tools
