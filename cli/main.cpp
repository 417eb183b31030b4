// The flags of the `troupe` command.

#include <troupe/cli/commands.hpp>
#include <troupe/cli/output.hpp>

#include <CLI/CLI.hpp>

#include <charconv>
#include <iostream>
#include <limits>

namespace {

using namespace troupe::cli;

/// CLI11's own conversion reads "010" as octal, and lets numbers wrap.
template <class T>
CLI::Option* add_count(CLI::App& command, const std::string& name, T& value, T least, const std::string& help,
                       T most = std::numeric_limits<T>::max()) {
  const auto read = [&value, name, least, most](const std::string& text) {
    const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (failure != std::errc{} || end != text.data() + text.size() || value < least || value > most) {
      throw CLI::ValidationError{name, "'" + text + "' is not a whole number from " + std::to_string(least) +
                                           " to " + std::to_string(most)};
    }
  };
  CLI::Option* option = command.add_option_function<std::string>(name, read, help)->type_name("N");
  return value >= least ? option->default_str(std::to_string(value)) : option;
}

constexpr int max_processes = 1024;

std::string not_empty(const std::string& text) {
  return text.empty() ? "the value is empty" : "";
}

void add_text(CLI::App& command, const std::string& name, std::string& value, const std::string& kind,
              const std::string& help) {
  command.add_option(name, value, help)->type_name(kind)->capture_default_str()->check(not_empty);
}

/// All of them, or those that `only` names.
void add_settings(CLI::App& command, troupe::named_values& given,
                  const std::set<std::string_view>& only = {}) {
  for (const troupe::setting& entry : troupe::all_settings()) {
    const std::string flag{entry.flag};
    if (!only.empty() && !only.contains(entry.flag)) {
      continue;
    }
    if (entry.kind.empty()) {
      command.add_flag_callback(flag, [&given, flag] { given[flag] = "1"; }, std::string{entry.help});
    } else {
      command
          .add_option_function<std::string>(
              flag, [&given, flag](const std::string& value) { given[flag] = value; },
              std::string{entry.help})
          ->type_name(std::string{entry.kind})
          ->check(not_empty);
    }
  }
}

void add_launch(CLI::App& command, launch_flags& flags) {
  add_text(command, "--listen", flags.listen, "HOST:PORT",
           "On the first host: where the others join [default: a free port on loopback]");
  add_text(command, "--join", flags.join, "HOST:PORT",
           "On any other host: the first one's address, or the job's checkpoint folder");
  command.get_option("--join")->excludes("--listen");
  add_count(command, "--hosts", flags.hosts, 1,
            "The job starts when this many have come, with the first [default: 1; with --join, any number]");
  add_count(command, "--max-restarts", flags.max_restarts, 0,
            "How many of this host's processes are replaced if they die");
  add_settings(command, flags.settings);
}

CLI::App* add_train(CLI::App& app, train_flags& flags) {
  CLI::App& command =
      *app.add_subcommand("train", "Train a model of built-in operators, in processes that this starts");
  add_count(command, "-n", flags.trainers, 0, "Trainer processes", max_processes);
  add_count(command, "--shards", flags.shards, 0,
            "Processes that hold only shards; with none, the trainers hold them", max_processes);
  add_count<std::int64_t>(
      command, "--slices", flags.slices, 1,
      "Slices in a batch; the weights depend on this and not on -n [default: one for each trainer]");
  add_count<std::int64_t>(command, "--batch", flags.batch, 1, "Samples in a step, over all trainers");
  add_count<std::int64_t>(command, "--epochs", flags.epochs, 0, "Passes over the data");
  add_text(command, "--optimizer", flags.optimizer, "NAME",
           "sgd, momentum, adagrad, adadelta, rmsprop, adam or adamw");
  command.add_option("--lr", flags.rate, "The first learning rate, which falls along a cosine")
      ->capture_default_str()
      ->check(not_empty);
  add_count<std::uint64_t>(command, "--seed", flags.seed, 0,
                           "Seeds the first weights and the order of the samples");
  add_text(command, "--data", flags.data, "DIR", "A folder of IDX, NPY or NPZ files, or one NPZ file");
  add_text(command, "--model", flags.model, "FILE",
           "A model in Protobuf text format [default: a network with two hidden layers]");
  add_text(command, "--device", flags.device, "NAME",
           "Such as cpu or gpu:1 [default: the best that can run the model]");
  add_text(command, "--shard-device", flags.shard_device, "NAME",
           "Where the shards keep and update the weights [default: --device]");
  add_text(command, "--save", flags.save, "FILE", "Write the final weights as safetensors");
  add_text(command, "--consistency", flags.consistency, "MODE",
           "How long a trainer waits for the others: sync, stale:N or async");
  add_text(command, "--checkpoint", flags.checkpoint, "DIR",
           "Write checkpoints here, and resume if it holds one");
  add_count<std::int64_t>(command, "--checkpoint-every", flags.checkpoint_every, 1,
                          "Steps between checkpoints [default: an epoch]")
      ->needs("--checkpoint");
  add_text(command, "--start-from", flags.start_from, "PATH",
           "Take the first weights from another run's checkpoint, or from a safetensors file");
  command
      .add_flag("--with-optimizer-state", flags.with_optimizer_state,
                "Take that checkpoint's optimizer state too")
      ->needs("--start-from");
  add_count(command, "--min-trainers", flags.min_trainers, 1,
            "With fewer, the job waits for more [default: it ends when none is left]");
  add_count(command, "--copies", flags.copies, 1,
            "Processes that hold each piece of the weights and optimizer state [default: 2]");
  add_launch(command, flags.launch);
  command.add_flag("--json", flags.json, "Print one JSON object for each event");
  return &command;
}

CLI::App* add_run(CLI::App& app, run_flags& flags) {
  CLI::App& command =
      *app.add_subcommand("run", "Start processes of a program as one job: troupe run -n N -- PROGRAM ...");
  add_count(command, "-n", flags.processes, 0, "Processes on this host", max_processes);
  add_launch(command, flags.launch);
  command.add_flag("--fail-fast", flags.fail_fast, "Stop all processes when one fails");
  return &command;
}

CLI::App* add_status(CLI::App& app, status_flags& flags) {
  CLI::App& command = *app.add_subcommand("status", "Show a running job");
  command
      .add_option("ADDRESS", flags.address, "Where its head listens, as HOST:PORT, or its checkpoint folder")
      ->required();
  command.add_flag("--watch", flags.watch, "Show it every second, until it ends");
  command.add_flag("--json", flags.json, "Print one JSON object each time");
  add_settings(command, flags.settings, {"--token-file", "--tls", "--plain-text"});
  return &command;
}

CLI::App* add_certs(CLI::App& app, certs_flags& flags) {
  constexpr int max_days = 36500;
  CLI::App& command = *app.add_subcommand("certs", "Make a private CA and node certificates, for --tls");
  command.add_option("DIR", flags.folder, "Gets the CA, unless it has one")->required()->check(not_empty);
  command
      .add_option("NAME", flags.names,
                  "Hosts that get a folder each in DIR [default: one certificate for all, in DIR]")
      ->check(not_empty);
  add_count(command, "--days", flags.days, 1, "How long the node certificates last", max_days);
  return &command;
}

int dispatch(std::vector<std::string> words) {
  if (!words.empty() && words.front() == "worker") {  // Started by `train`, and not for people.
    return work(std::span{words}.subspan(1));
  }
  CLI::App app{"Troupe: actors for distributed training.", "troupe"};
  app.set_version_flag("--version", "troupe " TROUPE_VERSION);
  app.require_subcommand(0, 1);

  train_flags for_train;
  const CLI::App* train_command = add_train(app, for_train);
  run_flags for_run;
  const CLI::App* run_command = add_run(app, for_run);
  status_flags for_status;
  const CLI::App* status_command = add_status(app, for_status);
  certs_flags for_certs;
  const CLI::App* certs_command = add_certs(app, for_certs);

  bool json = false;
  CLI::App* devices_command = app.add_subcommand("devices", "List this machine's devices");
  devices_command->add_flag("--json", json, "Print a JSON list");

  std::string folder;
  std::string file;
  CLI::App* checkpoint_command =
      app.add_subcommand("checkpoint", "Verify checkpoints, or export one's weights")->require_subcommand(1);
  CLI::App* inspect_command =
      checkpoint_command->add_subcommand("inspect", "Verify and describe checkpoints");
  CLI::App* export_command = checkpoint_command->add_subcommand(
      "export", "Write the weights of the newest whole checkpoint as one safetensors file");
  for (CLI::App* command : {inspect_command, export_command}) {
    command->add_option("DIR", folder, "One checkpoint, or the folder that holds them")
        ->required()
        ->check(not_empty);
  }
  inspect_command->add_flag("--json", json, "Print one JSON object for each checkpoint");
  export_command->add_option("FILE", file, "The file to write")->required()->check(not_empty);

  std::string name;
  bool markdown = false;
  CLI::App* ops_command = app.add_subcommand("ops", "List the operators, or explain one");
  CLI::Option* name_option = ops_command->add_option("NAME", name, "The operator to explain");
  ops_command->add_flag("--markdown", markdown, "Print the reference page of all operators")
      ->excludes(name_option);

  if (!words.empty() && words.front() == "help") {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  // What follows "--" is the program's, whatever it looks like.
  if (const auto dashes = std::ranges::find(words, "--"); dashes != words.end() && words.front() == "run") {
    for_run.command.assign(dashes + 1, words.end());
    words.erase(dashes, words.end());
  }
  try {
    app.parse(std::vector(words.rbegin(), words.rend()));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& mistake) {
    const bool lacks_dashes = run_command->parsed() && for_run.command.empty() &&
                              dynamic_cast<const CLI::ExtrasError*>(&mistake) != nullptr;
    throw usage_error{{troupe::errc::invalid_argument,
                       std::string{mistake.what()} + (lacks_dashes ? "; a program goes after '--'" : "") +
                           " (see --help)"}};
  }

  if (train_command->parsed()) {
    for (const CLI::Option* option : train_command->parse_order()) {
      for_train.given.insert(option->get_name());
    }
    return train(for_train);
  }
  if (run_command->parsed()) {
    return run(for_run);
  }
  if (status_command->parsed()) {
    return show_status(for_status);
  }
  if (certs_command->parsed()) {
    return make_certificates(for_certs);
  }
  if (devices_command->parsed()) {
    return list_devices(json);
  }
  if (checkpoint_command->parsed()) {
    return inspect_command->parsed() ? inspect_checkpoints(folder, json) : export_checkpoint(folder, file);
  }
  if (ops_command->parsed()) {
    return list_operators(name, markdown);
  }
  std::cerr << app.help();
  return status_bad_input;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int status = dispatch({argv + 1, argv + argc});
    emit({});  // What is still in the buffer may not fit on the disk.
    return status;
  } catch (const usage_error& mistake) {
    std::cerr << "troupe: " << troupe::printable(mistake.what()) << '\n';
    return status_bad_input;
  } catch (const std::exception& failure) {
    std::cerr << "troupe: " << troupe::printable(failure.what()) << '\n';
    return status_failed;
  }
}
