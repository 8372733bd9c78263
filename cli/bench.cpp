#include <fmt/core.h>

#include <algorithm>

#include "ceilings.hpp"
#include "commands.hpp"
#include "support/names.hpp"
#include "support/stopwatch.hpp"
#include "support/system.hpp"
#include "validation/synthetic.hpp"
#include "workloads.hpp"

namespace moeq::cli {
namespace {

constexpr Named<double StageTimes::*> kStages[] = {{"route", &StageTimes::route},
                                                   {"plan", &StageTimes::plan},
                                                   {"quantize", &StageTimes::quantize},
                                                   {"gate_up", &StageTimes::gate_up},
                                                   {"down", &StageTimes::down}};

/// For one layer: the mean over a turn of all the layers.
struct Sample {
    double seconds = 0;
    double weight_bytes = 0;
    double operations = 0;
    StageTimes stages;
};

/// The sample with the median time.
Sample measure(Workload& workload, int64_t tokens, double seconds) {
    // A model's router would send the same tokens to the same experts, so each call takes another window of these.
    constexpr int64_t kSpareTokens = 256;
    validation::Rng rng(3);
    const std::vector<float> x = validation::gaussian((tokens + kSpareTokens) * workload.inputs, rng);
    std::vector<float> y(tokens * workload.outputs);
    const auto layers = static_cast<double>(workload.timed_layers);
    const auto take_sample = [&](int64_t calls) {
        Sample sample;
        for (int64_t i = 0; i < calls; ++i) {
            const float* window = &x[rng() % kSpareTokens * workload.inputs];
            const Call call = workload.next({window, tokens, workload.inputs}, {y.data(), tokens, workload.outputs});
            const Clock::time_point start = Clock::now();
            call.run({.times = &sample.stages});
            sample.seconds += std::chrono::duration<double>(Clock::now() - start).count() / layers;
            sample.weight_bytes += static_cast<double>(call.weight_bytes) / layers;
            sample.operations += static_cast<double>(call.operations) / layers;
        }
        for (const auto& stage : kStages) sample.stages.*stage.value /= layers;
        return sample;
    };

    take_sample(1);
    constexpr size_t kFewestSamples = 3;
    std::vector<Sample> samples;
    for (double spent = 0; spent < seconds || samples.size() < kFewestSamples; spent += samples.back().seconds * layers) {
        samples.push_back(take_sample(workload.timed_layers));
    }
    std::sort(samples.begin(), samples.end(), [](auto& a, auto& b) { return a.seconds < b.seconds; });
    return samples[samples.size() / 2];
}

}  // namespace

Report bench(const BenchArguments& arguments) {
    const Options options = arguments.flags.options();
    const Context& context = options.context;
    const Progress progress;
    const std::unique_ptr<Workload> workload = make_workload(arguments, options, progress);
    progress.show("measuring the ceilings");
    const Ceilings ceilings = measure_ceilings(context);
    const bool in_int8 = workload->kernels.find("int8") != std::string::npos;
    const double arithmetic_ceiling = in_int8 ? ceilings.int8_gops : ceilings.f32_gflops;

    Json results = Json::array();
    std::vector<std::vector<std::string>> table = {{"tokens", "ms"}};
    for (const auto& stage : kStages) table[0].emplace_back(stage.name);
    table[0].insert(table[0].end(), {"GB/s", "of read", "GFLOP/s", in_int8 ? "of int8" : "of f32", "tokens/s"});
    for (const int tokens : arguments.tokens) {
        progress.show(concat("timing ", tokens, " tokens"), results.size(), arguments.tokens.size());
        const Sample sample = measure(*workload, tokens, arguments.seconds);
        const double gbps = 1e-9 * sample.weight_bytes / sample.seconds;
        const double gflops = 1e-9 * sample.operations / sample.seconds;
        const double tokens_per_second = tokens / sample.seconds / static_cast<double>(workload->model_layers);
        Json stages;
        std::vector<std::string> row = {concat(tokens), fmt::format("{:.3f}", 1e3 * sample.seconds)};
        for (const auto& [name, stage] : kStages) {
            stages[name] = 1e3 * sample.stages.*stage;
            row.push_back(fmt::format("{:.3f}", 1e3 * sample.stages.*stage));
        }
        row.insert(row.end(), {fmt::format("{:.1f}", gbps), fmt::format("{:.0f}%", 100 * gbps / ceilings.read_gbps),
                               fmt::format("{:.0f}", gflops), fmt::format("{:.0f}%", 100 * gflops / arithmetic_ceiling),
                               fmt::format("{:.1f}", tokens_per_second)});
        table.push_back(row);
        results.push_back({{"tokens", tokens},
                           {"ms", 1e3 * sample.seconds},
                           {"stage_ms", stages},
                           {"gbps", gbps},
                           {"gflops", gflops},
                           {"read_share", gbps / ceilings.read_gbps},
                           {"arithmetic_share", gflops / arithmetic_ceiling},
                           {"tokens_per_second", tokens_per_second}});
    }

    const double pack_gbps = 1e-9 * static_cast<double>(workload->packed_bytes) / workload->pack_seconds;
    const Json json = {
        {"workload", workload->description},
        {"cpu", cpu_name()},
        {"isa", context.isa()},
        {"threads", context.threads()},
        {"model_layers", workload->model_layers},
        {"pack_gbps", options.repack ? Json(pack_gbps) : Json()},
        {"scratch_bytes", context.scratch_bytes()},
        {"ceilings",
         {{"read_gbps", ceilings.read_gbps}, {"int8_gops", ceilings.int8_gops}, {"f32_gflops", ceilings.f32_gflops}}},
        {"results", results}};
    return {json, fmt::format("{}\n{}, {} threads, {}\nCeilings: read {:.1f} GB/s, int8 {:.0f} GOP/s, f32 {:.0f} GFLOP/s"
                              "\n\n{}\nTimes are milliseconds for one layer; tokens/s is through {} of them.\n",
                              workload->description, context.isa(), context.threads(),
                              options.repack ? fmt::format("packed at {:.1f} GB/s", pack_gbps) : "not repacked",
                              ceilings.read_gbps, ceilings.int8_gops, ceilings.f32_gflops, format_table(table),
                              workload->model_layers)};
}

}  // namespace moeq::cli
