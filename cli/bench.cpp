#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <map>

#include "ceilings.hpp"
#include "commands.hpp"
#include "moe/context.hpp"
#include "support/names.hpp"
#include "support/stopwatch.hpp"
#include "support/system.hpp"
#include "validation/reference.hpp"
#include "validation/synthetic.hpp"
#include "workloads.hpp"

namespace moeq::cli {
namespace {

constexpr Named<double StageTimes::*> kStages[] = {
    {"route", &StageTimes::route},     {"plan", &StageTimes::plan}, {"quantize", &StageTimes::quantize},
    {"gate_up", &StageTimes::gate_up}, {"down", &StageTimes::down}, {"combine", &StageTimes::combine}};

/// For one layer: the mean over a turn of all the layers.
struct Sample {
    double seconds = 0;
    double weight_bytes = 0;
    double operations = 0;
    StageTimes stages;
};

/// Times a workload at one token count.
class Timer {
  public:
    Timer(Workload& workload, const Context& context, int64_t tokens)
        : workload_(workload),
          gpu_(context.state().gpu.get()),
          on_gpu_(on_gpu(context)),
          stream_(gpu_ != nullptr ? gpu_->make_stream() : nullptr),
          tokens_(tokens),
          x_(context, {validation::gaussian((tokens + kSpareTokens) * workload.inputs, rng_).data(),
                       tokens + kSpareTokens, workload.inputs}),
          y_(context, {std::vector<float>(tokens * workload.outputs).data(), tokens, workload.outputs}) {
        take_sample(1);  // grows the scratch
    }

    /// The sample with the median time.
    Sample measure(double seconds, size_t fewest) {
        // On a stream calls follow each other with no wait between them, as a model's layers do.
        const int64_t calls = round_up(int64_t{gpu_ == nullptr ? 1 : (tokens_ < 512 ? 16 : 4)}, workload_.timed_layers);
        std::vector<Sample> samples;
        const Clock::time_point start = Clock::now();
        while (std::chrono::duration<double>(Clock::now() - start).count() < seconds || samples.size() < fewest) {
            samples.push_back(take_sample(calls));
        }
        std::sort(samples.begin(), samples.end(), [](auto& a, auto& b) { return a.seconds < b.seconds; });
        return samples[samples.size() / 2];
    }

  private:
    /// A model's router would send the same tokens to the same experts, so each call takes another window of x.
    static constexpr int64_t kSpareTokens = 256;

    Sample take_sample(int64_t count) {
        const double share = 1 / static_cast<double>(count);
        Sample sample;
        std::vector<Call> calls(count);
        for (Call& call : calls) {
            call = workload_.next(x_.matrix.slice(static_cast<int64_t>(rng_() % kSpareTokens), tokens_), y_.matrix);
            sample.weight_bytes += share * static_cast<double>(call.weight_bytes);
            sample.operations += share * static_cast<double>(call.operations);
        }
        void* stream = stream_.get();
        std::function<void()> run = [&] {
            for (const Call& call : calls) call.run({.stream = stream, .times = on_gpu_ ? nullptr : &sample.stages});
        };
        // Servers replay a graph, which takes the host out of the time. Hybrid layers would not stream in one.
        if (gpu_ != nullptr && gpu_->placement() == nullptr) {
            run = gpu_->capture(stream, run);
            run();  // the first launch also loads the graph
            gpu_->wait(stream);
        }
        const Clock::time_point start = Clock::now();
        run();
        if (gpu_ != nullptr) gpu_->wait(stream);
        sample.seconds = share * std::chrono::duration<double>(Clock::now() - start).count();
        // Timing a GPU's stages keeps them from overlapping, so it is done apart.
        for (size_t i = 0; i < calls.size() && on_gpu_; ++i) calls[i].run({.stream = stream, .times = &sample.stages});
        for (const auto& stage : kStages) sample.stages.*stage.value *= share;
        return sample;
    }

    Workload& workload_;
    gpu::Device* gpu_;  // if it has streams
    bool on_gpu_;
    std::shared_ptr<void> stream_;
    int64_t tokens_;
    validation::Rng rng_{3};
    Placed x_;
    Placed y_;
};

Json to_json(const Sample& sample) {
    Json stages;
    for (const auto& [name, stage] : kStages) stages[name] = 1e3 * sample.stages.*stage;
    return {{"ms", 1e3 * sample.seconds},
            {"stage_ms", stages},
            {"gbps", 1e-9 * sample.weight_bytes / sample.seconds},
            {"gflops", 1e-9 * sample.operations / sample.seconds}};
}

/// `arithmetic` is the ceiling of the type that the workload multiplies in.
Json to_json(const Ceilings& ceilings, const Workload& workload) {
    const Precision precision = validation::precision_in(workload.kernels);
    const bool in_bf16 = precision == Precision::bf16 && ceilings.bf16_gflops != 0;
    const double in_floats = in_bf16 ? ceilings.bf16_gflops : ceilings.f32_gflops;
    return {{"read_gbps", ceilings.read_gbps},
            {"int8_gops", ceilings.int8_gops},
            {"bf16_gflops", ceilings.bf16_gflops},
            {"f32_gflops", ceilings.f32_gflops},
            {"arithmetic", precision == Precision::int8 ? ceilings.int8_gops : in_floats}};
}

void answer_lines(Workload& workload, const Context& context, CeilingMeter& meter, double seconds) {
    std::map<int, Timer> timers;
    for (int tokens = 0; std::cin >> tokens;) {
        require(tokens >= 0 && tokens <= kMostTokens, "a token count must be from 0 to ", kMostTokens);
        if (tokens == 0) {
            std::cout << to_json(meter.measure(3), workload) << '\n' << std::flush;
        } else {
            std::cout << to_json(
                             timers.try_emplace(tokens, workload, context, tokens).first->second.measure(seconds, 1))
                      << '\n'
                      << std::flush;
        }
    }
    require(std::cin.eof(), "each line of input must be a token count");
}

std::string tabulate(const Json& results) {
    std::vector<std::vector<std::string>> table = {{"tokens", "ms"}};
    for (const auto& stage : kStages) table[0].emplace_back(stage.name);
    table[0].insert(table[0].end(), {"GB/s", "of ceiling", "GFLOP/s", "of ceiling", "tokens/s"});
    if (results[0].contains("hit_rate")) table[0].insert(table[0].end(), {"hits", "read"});
    for (const Json& result : results) {
        const auto fixed = [](double value, int digits) { return fmt::format("{:.{}f}", value, digits); };
        const auto percent = [&](const Json& share) {
            return share.is_null() ? "-" : fixed(100 * share.get<double>(), 0) + "%";
        };
        std::vector<std::string> row = {result["tokens"].dump(), fixed(result["ms"], 3)};
        for (const auto& stage : kStages) row.push_back(fixed(result["stage_ms"][stage.name], 3));
        row.insert(row.end(), {fixed(result["gbps"], 1), percent(result["read_share"]), fixed(result["gflops"], 0),
                               percent(result["arithmetic_share"]), fixed(result["tokens_per_second"], 1)});
        if (result.contains("hit_rate"))
            row.insert(row.end(), {percent(result["hit_rate"]), format_bytes(result["bytes_read"])});
        table.push_back(row);
    }
    return format_table(table);
}

}  // namespace

Report bench(const BenchArguments& arguments) {
    const Options options = arguments.flags.options();
    const Context& context = options.context;
    const Progress progress;
    const std::unique_ptr<Workload> workload = make_workload(arguments, options, progress);
    progress.show("measuring the ceilings");
    CeilingMeter meter(context);
    if (arguments.paced) {
        answer_lines(*workload, context, meter, arguments.seconds);
        return {};
    }
    const Ceilings ceilings = meter.measure(9);
    const Json limits = to_json(ceilings, *workload);

    Json results = Json::array();
    for (const int tokens : arguments.tokens) {
        progress.show(concat("timing ", tokens, " tokens"), results.size(), arguments.tokens.size());
        Timer timer(*workload, context, tokens);
        const CacheStats before = workload->cache_stats().value_or(CacheStats());
        const Sample sample = timer.measure(arguments.seconds, 3);
        Json result = {{"tokens", tokens}};
        result.update(to_json(sample));
        result["read_share"] = result["gbps"].get<double>() / ceilings.read_gbps;
        const double arithmetic = limits["arithmetic"];
        result["arithmetic_share"] = arithmetic != 0 ? Json(result["gflops"].get<double>() / arithmetic) : Json();
        result["tokens_per_second"] = tokens / sample.seconds / static_cast<double>(workload->model_layers);
        if (const auto now = workload->cache_stats()) {
            result["hit_rate"] =
                CacheStats{.hits = now->hits - before.hits, .misses = now->misses - before.misses}.hit_rate();
            result["bytes_read"] = now->bytes_read - before.bytes_read;
        }
        results.push_back(result);
    }

    const auto& gpu = context.state().multiplier;
    const std::string arithmetic =
        gpu ? (context.state().gpu ? "" : " (by the CPU, so the GPU may pass it)")
            : fmt::format(", int8 {:.0f} GOP/s, {}f32 {:.0f} GFLOP/s", ceilings.int8_gops,
                          ceilings.bf16_gflops != 0 ? fmt::format("bf16 {:.0f} GFLOP/s, ", ceilings.bf16_gflops) : "",
                          ceilings.f32_gflops);
    const double pack_gbps = 1e-9 * static_cast<double>(workload->packed_bytes) / workload->pack_seconds;
    const std::optional<CacheStats> cache = workload->cache_stats();
    std::string held = options.repack ? fmt::format("packed at {:.1f} GB/s", pack_gbps) : "not repacked";
    if (cache)
        held = fmt::format("{} streamed with a budget of {}", format_bytes(cache->streamed_bytes),
                           format_bytes(cache->budget));
    const Json json = {{"workload", workload->description},
                       {"cpu", cpu_name()},
                       {"device", context.device()},
                       {"gpu", gpu ? Json(gpu->model()) : Json()},
                       {"isa", context.isa()},
                       {"threads", context.threads()},
                       {"partitions", context.partitions()},
                       {"model_layers", workload->model_layers},
                       {"pack_gbps", options.repack && !cache ? Json(pack_gbps) : Json()},
                       {"ram_budget", cache ? Json(cache->budget) : Json()},
                       {"may_be_cached", workload->may_be_cached},
                       {"scratch_bytes", context.scratch_bytes()},
                       {"ceilings", limits},
                       {"results", results}};
    return {json, fmt::format("{}\n{}, {} threads, {}\nCeilings: read {:.1f} GB/s{}"
                              "\n\n{}\nTimes are milliseconds for one layer; tokens/s is through {} of them.\n{}",
                              workload->description, gpu ? gpu->model() : context.isa(), context.threads(), held,
                              ceilings.read_gbps, arithmetic, tabulate(results), workload->model_layers,
                              workload->may_be_cached
                                  ? "These layers are small enough to stay in cache, which a whole model may not.\n"
                                  : "")};
}

}  // namespace moeq::cli
