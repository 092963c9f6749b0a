"""The means of a batch over all ranks. One process by itself never comes here."""

from ...distributed.buffers import Buffers
from .batches import Batch
from .source import BatchResult, GradientSource, ModuleState


class AveragedSource(GradientSource):
    """Runs a loss over each rank's batch, and averages by their weights."""

    def _means(self, batch: Batch, state: ModuleState) -> BatchResult:
        replicas, buffers = self.replicas, list[Buffers]()
        if replicas.are_several:
            state.watch = lambda modules: buffers.append(Buffers(self.loss.model, modules))
        with replicas.sync(self.phase) as report:
            loss, metrics, weight, groups, passes = super()._means(batch, state)
            written = buffers[0].written() if buffers else {}
            if replicas.are_several:
                replicas.announce(report, [loss, metrics], passes[0].means, written)
            report.number = weight
        if replicas.are_several:
            loss, metrics = replicas.average_results([loss, metrics], written, weight)
            groups = replicas.gathered(groups)[0] if self.loss.in_order else groups
        for gradients in passes:
            gradients.average(groups, replicas, weight)
        return BatchResult(loss, metrics, report.total, groups, passes)

    def _weight_of_gradients(self, weight: float, count: int) -> float:
        return self.replicas.weight_of_gradients(weight, count)
