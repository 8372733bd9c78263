#include "cpu/linear.hpp"

#include "cpu/phase.hpp"

namespace moeq::cpu {
namespace {

PreparedTokens inputs_of(const LinearLayer& layer, const ConstMatrix& x, int64_t slots_per_row) {
    PreparedTokens inputs(x, slots_per_row);
    for (const Projection& projection : layer.projections) inputs.want(projection);
    return inputs;
}

}  // namespace

int64_t LinearLayer::scratch_per_row() const {
    return inputs_of(*this, {nullptr, DType::f32, 1, projections[0].shape().cols}, 1).bytes_per_token();
}

void LinearLayer::run(Device& device, ConstMatrix x, const Assignment& assignment, std::span<const Matrix> outputs,
                      int64_t first_output, Stopwatch& watch) const {
    PreparedTokens inputs = inputs_of(*this, x, assignment.slots / x.rows);
    Runs runs(assignment, inputs.bytes_per_token());
    Phase prepare;
    Phase products;
    const ScratchPool::Lease lease(device.scratch, [&](Carver& carver) {
        inputs.carve(carver);
        runs.carve(carver);
        prepare.carve(carver, device.threads);
        products.carve(carver, device.threads);
    });
    runs.cut();

    // A task is a run and a panel, counting through the panels of all the banks.
    int64_t panels = 0;
    for (const Projection& projection : projections) panels += projection.bank().panels();
    struct Place {
        const Run& run;
        size_t bank;
        int64_t index;
        Panel panel;
    };
    const auto locate = [&](int64_t task) -> Place {
        const Run& run = runs[task / panels];
        size_t bank = 0;
        int64_t index = task % panels;
        while (index >= projections[bank].bank().panels()) index -= projections[bank++].bank().panels();
        return {run, bank, index, projections[bank].bank().panel(run.expert, index)};
    };
    const auto multiply = [&](int64_t task, int64_t next_task) {
        const auto [run, bank, index, panel] = locate(task);
        const void* tokens[kLongestRun];
        TileRow product[kLongestRun];
        inputs.gather(projections[bank].arithmetic(), assignment, run, tokens);
        projections[bank].multiply(run.expert, panel, locate(next_task).panel, tokens, run.count, product);
        const Matrix& y = outputs[bank];
        for (int i = 0; i < run.count; ++i) {
            void* to = y.at(first_output + assignment.slot(run.first_row + i), index * kPanelRows);
            device.path.common->store(product[i], panel.rows, y.dtype, to);
        }
    };

    const int workers = device.workers_for(runs.size() * panels);
    prepare.start(x.rows, workers);
    products.start(runs.size() * panels, workers);
    watch.lap(&StageTimes::plan);
    device.run(workers, [&](int worker) {
        prepare.work(worker, [&](int64_t row, int64_t) { inputs.prepare(device.path, row); });
        products.work(worker, multiply);
    });
    watch.lap(&StageTimes::quantize, prepare.finished_at());
    watch.lap(&StageTimes::down);
}

}  // namespace moeq::cpu
