#include <troupe/actors/devices/client/array_copier.hpp>
#include <troupe/actors/parameters/tables/row_batch.hpp>
#include <troupe/actors/training/training.hpp>
#include <troupe/python/native/bindings.hpp>

namespace troupe {

struct training_access {
  /// It keeps the weights and the gradients' buffers, and does not keep the run from ending.
  static std::shared_ptr<const void> memory_of(const training& run) { return run.client_; }
  /// On a GPU too.
  static array_view gradients_of(slice& part) {
    return part.is_sharded() ? array_view{part.gradients()} : part.buffer().writable();
  }
  static bool is_sharded(const slice& part) { return part.is_sharded(); }
  static array gradient_of(slice& part, std::string_view name) { return part.gradient_of(name); }
  static void take_rows(slice& part, const std::string& table, const row_batch& gradients) {
    part.take_rows(table, key_span::of(gradients.keys), gradients.values);
  }
};

namespace python {
namespace {

struct run_state {
  run_state(node& own, const std::vector<parameter>& parameters, training_options options, bool has_state)
      : home{own.share()}, run{own, parameters, with_callbacks(std::move(options), has_state)} {}

  training_options with_callbacks(training_options options, bool has_state) {
    if (has_state) {  // A blocking `next` calls them on its own thread, without the loop lock.
      options.save_state = [this] {
        const nb::gil_scoped_acquire gil;
        std::vector<loan> parts;
        std::size_t size = 0;
        for (const nb::object made = save(); const nb::handle part : made) {
          size += parts.emplace_back(borrow(part)).view.size_bytes();
        }
        std::string joined;
        joined.reserve(size);
        for (const loan& part : parts) {
          joined.append(reinterpret_cast<const char*>(part.view.data()), part.view.size_bytes());
        }
        return joined;
      };
      options.load_state = [this](std::string_view bytes) {
        const nb::gil_scoped_acquire gil;
        load(nb::bytes{bytes.data(), bytes.size()});
      };
    }
    return options;
  }

  [[nodiscard]] training_step& open_step() const {
    if (step == nullptr) {
      fail(errc::invalid_state, "no step is open");
    }
    return *step;
  }

  [[nodiscard]] slice& slice_at(std::size_t position) const {
    if (position >= slices.size()) {
      fail(errc::invalid_state, "the step has no such slice");
    }
    return slices[position];
  }

  [[nodiscard]] loan lend_own(array_view view) {
    if (!memory.owner && view.size() > 0) {
      memory = lend(*home, view, training_access::memory_of(run));
    }
    return {std::move(view), memory.owner, memory.gpu};
  }

  std::shared_ptr<node> home;
  nb::handle save;  ///< These two are valid during `next`. To own them would hide a cycle from the collector.
  nb::handle load;
  training run;
  loan memory;  ///< All views of the run share its owner, so that only the last one's end waits for a GPU.
  training_step* step = nullptr;
  std::span<slice> slices;
  future<std::vector<array>> rows;  ///< That are being fetched.
  std::recursive_mutex mutex;
};

using held_run = held<run_state>;

template <class Work>
auto in_run(const held_run& self, const Work& work) {
  return self.use([&](run_state& state) {
    const auto turn = take_turn(state.mutex);
    return work(state);
  });
}

std::string bytes_in(nb::handle given) {
  const auto bytes = nb::cast<nb::bytes>(given);
  return {bytes.c_str(), bytes.size()};
}

nb::bytes to_bytes(const std::string& text) {
  return nb::bytes{text.data(), text.size()};
}

training_options read_training_options(nb::handle given) {
  training_options options{
      .samples = field<std::int64_t>(given, "samples"),
      .batch = field<std::int64_t>(given, "batch"),
      .epochs = field<std::int64_t>(given, "epochs"),
      .steps = field<std::int64_t>(given, "steps"),
      .slices = field<std::int64_t>(given, "slices"),
      .seed = field<std::uint64_t>(given, "seed"),
      .shuffle = field<bool>(given, "shuffle"),
      .drop_last = field<bool>(given, "drop_last"),
      .optimizer = read_optimizer(given.attr("optimizer")).value_or(optimizer_options{}),
      .own_optimizer = field<bool>(given, "own_optimizer"),
      .consistency = consistency::parse(field<std::string>(given, "consistency")),
      .clip_norm = field<std::optional<double>>(given, "clip_norm"),
      .non_finite = read_non_finite(given),
      .shard_device = field<std::string>(given, "shard_device"),
      .arrays_on = field<std::string>(given, "arrays_on"),
      .stream = field<std::uint64_t>(given, "stream"),
      .alignment = field<std::int64_t>(given, "alignment"),
      .checkpoints = read_checkpoints(given.attr("checkpoints")),
      .checkpoint_every = field<std::int64_t>(given, "checkpoint_every"),
      .start_from = {bytes_in(given.attr("start_from")), field<bool>(given, "with_optimizer_state"),
                     field<bool>(given, "only_tables")},
      .state_on_demand = field<bool>(given, "state_on_demand"),
      .min_trainers = field<int>(given, "min_trainers"),
      .copies = field<int>(given, "copies"),
      .shard_weights = field<bool>(given, "shard_weights"),
      .gradient_type = parse_element_type(field<std::string>(given, "gradient_type"))};
  for (const nb::handle table : given.attr("tables")) {
    options.tables.push_back(read_table(table));
  }
  return options;
}

deferred_values read_deferred(nb::handle given, std::shared_ptr<node> home) {
  return {{parse_element_type(field<std::string>(given, "dtype")), field<extents>(given, "shape")},
          [make = keep(given.attr("make")), home = std::move(home)] {
            loan made;
            in_python([&] { made = python::borrow(kept_object(make)()); });
            const array copy = array_copier{*home}.copy_of(made.view);
            made = {};
            in_python(drop_kept_objects);
            return copy;
          }};
}

/// `given` has the tuples (name, values, optimizer or None, deferred values or None).
held_run start_run(const held_node& home, const nb::list& given, nb::handle settings, bool has_state) {
  std::vector<loan> loans;
  std::vector<parameter> parameters;
  for (const nb::handle entry : given) {
    parameters.push_back(
        {name_in(entry[0]), loans.emplace_back(borrow(entry[1])).view, read_optimizer(entry[2])});
    if (!entry[3].is_none()) {
      parameters.back().deferred = read_deferred(entry[3], home.use([](node& own) { return own.share(); }));
    }
  }
  const training_options options = read_training_options(settings);
  return held_run{home.use([&](node& own) {
    auto started = std::make_shared<run_state>(own, parameters, options, has_state);
    loans.clear();
    return started;
  })};
}

using plan_tuple = std::tuple<std::int64_t, std::int64_t, std::uint64_t, std::vector<std::int64_t>>;

plan_tuple plan_of(const slice& part) {
  return {part.index(), part.epoch(), part.seed(), {part.samples().begin(), part.samples().end()}};
}

/// At the end of the slices that Python knows: those that a lost trainer has left.
std::vector<plan_tuple> more_slices(const held_run& self) {
  return in_run(self, [](run_state& state) {
    const slice_range all = state.open_step().slices();
    std::vector<plan_tuple> plans;
    if (const auto known = std::ssize(state.slices); all.begin() + known != all.end()) {
      state.slices = state.step->slices();
      std::ranges::transform(state.slices.subspan(known), std::back_inserter(plans), plan_of);
    }
    return plans;
  });
}

/// The step's index, whether it is a replay, and its slices.
auto next_step(const held_run& self, nb::handle save, nb::handle load) {
  return in_run(self, [&](run_state& state) {
    state.save = save;
    state.load = load;
    // Only a slice that was not reported leaves the step open.
    training_step* const before = std::exchange(state.step, nullptr);
    const std::span<slice> slices_before = std::exchange(state.slices, {});
    try {
      state.step = state.run.next();
    } catch (const error&) {
      state.step = before;
      state.slices = slices_before;
      throw;
    }
    std::optional<std::tuple<std::int64_t, bool, std::vector<plan_tuple>>> step;
    if (state.step != nullptr) {
      state.slices = state.step->slices();
      std::vector<plan_tuple> plans;
      std::ranges::transform(state.slices, std::back_inserter(plans), plan_of);
      step.emplace(state.step->index(), state.step->is_replay(), std::move(plans));
    }
    return step;
  });
}

/// All of them for no name.
nb::object gradient_of(const held_run& self, std::size_t position, const std::optional<std::string>& name) {
  return to_python(in_run(self, [&](run_state& state) {
    slice& part = state.slice_at(position);
    if (name && training_access::is_sharded(part)) {  // Python may keep it after `done`.
      return lend(*state.home, training_access::gradient_of(part, *name));
    }
    return state.lend_own(name ? part.gradient(*name) : training_access::gradients_of(part));
  }));
}

nb::object sum_of(const held_run& self, const std::optional<std::string>& name) {
  return to_python(in_run(self, [&](run_state& state) {
    const training_step& step = state.open_step();
    return state.lend_own(name ? step.sum(*name) : step.sums().gradients.writable());
  }));
}

/// PyTorch has no read-only tensors, so its parameters get a view that is `writable`, and do not write.
nb::object weight_of(const held_run& self, const std::optional<std::string>& name, bool writable) {
  return to_python(in_run(self, [&](run_state& state) {
    const array_view view = name ? state.run.weight(*name) : array_view{state.run.weights()};
    return state.lend_own({const_cast<std::byte*>(view.data()),
                           view.spec(),
                           {.read_only = !writable, .on_gpu = view.on_gpu()}});
  }));
}

void bind_slices(nb::class_<held_run>& type) {
  type.def("gradient", gradient_of, nb::arg(), nb::arg().none())
      .def("skip_zeroing",
           [](const held_run& self, std::size_t position) {
             in_run(self, [&](run_state& state) { state.slice_at(position).skip_zeroing(); });
           })
      .def("omit",
           [](const held_run& self, std::size_t position, const std::string& name) {
             in_run(self, [&](run_state& state) { state.slice_at(position).omit(name); });
           })
      .def(
          "done",
          [](const held_run& self, std::size_t position, const std::string& name, nb::handle given) {
            in_run(self, [&, is_given = !given.is_none(), memory = borrow(given)](run_state& state) {
              is_given ? state.slice_at(position).done(name, memory.view)
                       : state.slice_at(position).done(name);
            });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("leaves_early",
           [](const held_run& self, std::size_t position) {
             return in_run(self, [&](run_state& state) { return state.slice_at(position).leaves_early(); });
           })
      .def("more_slices", more_slices)
      .def("sharing",
           [](const held_run& self) {
             return to_bytes(in_run(self, [](run_state& state) { return state.open_step().shared(); }));
           })
      .def("position",
           [](const held_run& self, int slice) {
             return to_bytes(
                 in_run(self, [&](run_state& state) { return state.open_step().position(slice); }));
           })
      .def("move_to",
           [](const held_run& self, std::size_t position, const nb::bytes& bytes) {
             in_run(self, [&, text = bytes_in(bytes)](run_state& state) {
               state.slice_at(position).move_to(text);
             });
           })
      .def("overwrite",
           [](const held_run& self, std::size_t position, const std::string& name, nb::handle values) {
             in_run(self, [&, memory = borrow(values)](run_state& state) {
               state.slice_at(position).overwrite(name, memory.view);
             });
           })
      .def("sum", sum_of, nb::arg().none())
      .def("sums",
           [](const held_run& self) {
             return in_run(self, [](run_state& state) {
               const step_sums& sums = state.open_step().sums();
               return std::tuple{sums.loss_sum, sums.weight, sums.omitted, sums.non_finite,
                                 sums.has_non_finite_rows};
             });
           })
      .def(
          "report",
          [](const held_run& self, std::size_t position, double loss_sum, std::optional<double> weight) {
            in_run(self, [&](run_state& state) { state.slice_at(position).report(loss_sum, weight); });
          },
          nb::arg(), nb::arg(), nb::arg().none())
      .def("adjust",
           [](const held_run& self, const std::string& group, nb::handle settings) {
             in_run(self, [&, changes = read_arguments(settings)](run_state& state) {
               state.open_step().adjust({group, changes});
             });
           })
      .def("share", [](const held_run& self, const nb::bytes& bytes) {
        in_run(self, [text = bytes_in(bytes)](run_state& state) { state.open_step().share(text); });
      });
}

/// For the methods of a slice that take a table, keys and rows.
template <auto Method>
void give_rows(const held_run& self, std::size_t position, const std::string& table, nb::handle keys,
               nb::handle values) {
  in_run(self, [&, listed = borrow(keys), rows = borrow(values)](run_state& state) {
    (state.slice_at(position).*Method)(table, key_span::of(listed.view), rows.view);
  });
}

void bind_tables(nb::class_<held_run>& type) {
  type.def("add_rows", give_rows<&slice::add_rows>)
      .def("load_rows", give_rows<&slice::load_rows>)
      .def("take_rows",
           [](const held_run& self, std::size_t position,
              const std::vector<std::pair<std::string, row_batch>>& all) {
             in_run(self, [&](run_state& state) {
               for (const auto& [table, gradients] : all) {
                 training_access::take_rows(state.slice_at(position), table, gradients);
               }
             });
           })
      .def("remove_rows",
           [](const held_run& self, std::size_t position, const std::string& table, nb::handle keys) {
             in_run(self, [&, listed = borrow(keys)](run_state& state) {
               state.slice_at(position).remove_rows(table, key_span::of(listed.view));
             });
           })
      .def("ask_for_rows",
           [](const held_run& self, const nb::list& given) {
             in_run(self, [requests = row_requests{given}](run_state& state) {
               detail::check_may_block().value();
               state.rows = state.run.rows_async(requests.all);
             });
           })
      .def("await_rows",
           [](const held_run& self) {
             nb::list all;
             for (const loan& rows : in_run(self, [](run_state& state) {
                    std::vector<loan> loans;
                    std::ranges::transform(std::exchange(state.rows, {}).get(), std::back_inserter(loans),
                                           [&](const array& one) { return lend(*state.home, one); });
                    return loans;
                  })) {
               all.append(to_python(rows));
             }
             return all;
           })
      .def("keys", [](const held_run& self, const std::string& table) {
        return to_python(
            in_run(self, [&](run_state& state) { return lend(*state.home, state.run.keys(table)); }));
      });
}

struct weights_pull {
  std::shared_ptr<node> home;
  future<std::vector<array>> weights;
};

using held_pull = held<weights_pull>;

held_pull start_pull(const held_run& self, const std::vector<std::string>& names) {
  return held_pull{in_run(self, [&](run_state& state) {
    detail::check_may_block().value();
    return std::make_shared<weights_pull>(state.home, state.run.pull_async(names));
  })};
}

nb::list await_weights(const held_pull& self) {
  nb::list all;
  for (const loan& one : self.use([](weights_pull& pull) {
         const auto weights = std::make_shared<std::vector<array>>(std::exchange(pull.weights, {}).get());
         loan memory;  // One owner, so that only the last view's end waits for a GPU.
         std::vector<loan> loans;
         for (const array& values : *weights) {
           memory = memory.owner || values.size() == 0 ? memory : lend(*pull.home, values, weights);
           loans.push_back({values.writable(), memory.owner, memory.gpu});
         }
         return loans;
       })) {
    all.append(to_python(one));
  }
  return all;
}

std::vector<double> evaluate(const held_run& self, std::int64_t samples, std::int64_t batch,
                             nb::handle metrics) {
  return in_run(self, [&](run_state& state) {
    return state.run.evaluate(samples, batch, [&state, metrics](std::int64_t first, std::int64_t count) {
      // On a GPU, a backward pass pulls sharded weights from a thread of PyTorch's.
      state.mutex.unlock();
      const std::unique_ptr<std::recursive_mutex, void (*)(std::recursive_mutex*)> turn_again{
          &state.mutex, [](std::recursive_mutex* mutex) { mutex->lock(); }};
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::vector<double>>(metrics(first, count));
    });
  });
}

nb::list saved_checkpoints(const held_run& self) {
  nb::list all;
  for (const saved_checkpoint& saved :
       in_run(self, [](run_state& state) { return state.run.checkpoints(); })) {
    const std::string text = saved.path ? saved.path.value().string() : saved.path.failure().what();
    all.append(nb::make_tuple(saved.step, static_cast<bool>(saved.path), to_bytes(text)));
  }
  return all;
}

}  // namespace

void bind_training(nb::module_& module) {
  nb::class_<held_pull>{module, "PulledWeights"}.def("get", await_weights);
  module.def("start_training", start_run);
  module.def("host_shard", [](const held_node& home) { home.use(host_shard); });
  nb::class_<held_run> type{module, "Training"};
  bind_slices(type);
  bind_tables(type);
  type.def("next", next_step, nb::arg(), nb::arg().none())
      .def("weight", weight_of, nb::arg().none(), nb::arg())
      .def("pull", start_pull)
      .def("evaluate", evaluate)
      .def("checkpoints", saved_checkpoints)
      .def("upcoming",
           [](const held_run& self, std::int64_t step) {
             std::vector<plan_tuple> plans;
             for (slice_plan& plan :
                  in_run(self, [step](run_state& state) { return state.run.upcoming(step); })) {
               plans.emplace_back(plan.index, plan.epoch, plan.seed, std::move(plan.samples));
             }
             return plans;
           })
      .def("progress",
           [](const held_run& self) {
             const training_progress now =
                 in_run(self, [](run_state& state) { return state.run.progress(); });
             return std::tuple{now.steps,  now.total_steps, now.steps_per_epoch, now.slices, now.loss_sum,
                               now.weight, now.norm,        now.skipped};
           })
      .def("place",
           [](const held_run& self) {
             return in_run(self, [](run_state& state) {
               return std::tuple{state.run.trainer(), state.run.trainers(), state.run.interrupted()};
             });
           })
      .def("shared",
           [](const held_run& self) {
             return to_bytes(in_run(self, [](run_state& state) { return state.run.shared(); }));
           })
      .def("unmatched",
           [](const held_run& self) {
             return in_run(self, [](run_state& state) { return state.run.unmatched(); });
           })
      .def("close", &held_run::close);
}

}  // namespace python
}  // namespace troupe
