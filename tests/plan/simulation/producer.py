"""The thread that fills a worker's ring."""

from plan.simulation.faults import require
from plan.simulation.seats import STEPS

from legato.model.graph import Epilogue
from legato.plan.abi import NONE


class Producer:
    def __init__(self, scene, worker):
        self.scene, self.worker = scene, worker
        self.slots = scene.program.shared.slots if scene.program.machine.tiles_in_flight else 0
        self.routed_parity = 0

    def loop(self):
        for step in range(STEPS):
            for task in self.worker.queue:
                if task.kind == "Gemv":
                    yield from self.copy_weights(task)
                elif task.kind == "Attend":
                    yield from self.copy_kv(task, step)
                elif task.kind == "Route":
                    yield from self.await_routing()
                elif task.kind == "Sample":
                    self.worker.produced = step + 1
                    self.worker.to_warps.ring()
                    yield

    def await_routing(self):
        if self.scene.splits_experts:
            yield from self.copy((NONE,))
        while self.worker.routed_parity == self.routed_parity:
            yield self.worker.to_producer
        self.routed_parity ^= 1
        yield

    def copy_weights(self, task):
        """A tile starts with its expert. Only the router's are the same on every rank."""
        worker = self.worker
        blocks, tiles_each = self.scene.gemv_tiles(task, worker)
        owner = NONE if task.epilogue == Epilogue.FLOAT32 else worker.rank.index
        for block in blocks:
            for index in range(tiles_each):
                place = NONE, block
                if task.epilogue == Epilogue.EXPERT_GATED:
                    place = self.scene.expert_block(worker, block)
                elif task.epilogue == Epilogue.EXPERT_RESIDUAL:
                    place = worker.listed_expert(index), block
                yield from self.copy((*place, task.weights, task.columns, owner))

    def copy_kv(self, task, step):
        scene, worker = self.scene, self.worker
        units = scene.active_units(task, step)
        while (units or scene.program.speculative) and worker.sealed < step:
            yield worker.to_producer
        for query_tile, split, kv_head in units:
            first = scene.seats[step][query_tile.start]
            entries = [
                ("kv", earlier, task.state, row, kv_head)
                for earlier in range(step)
                for row, seat in scene.seats[earlier].items()
                if seat.sequence == first.sequence
                and seat.accepted
                and scene.split_at(seat.position) == split
            ]
            require(worker.copyable.issuperset(entries), "stale KV")
            yield from self.copy((scene.oldest(task, first), *(worker.rank.results[at] for at in entries)))

    def copy(self, tile):
        worker = self.worker
        while len(worker.tiles) - min(worker.released) >= self.slots:
            yield worker.to_producer
        worker.tiles.append(tile)
        worker.to_warps.ring()
