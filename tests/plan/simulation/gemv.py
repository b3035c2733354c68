"""The GEMVs, and the ROUTE that selects their experts."""

import random
from collections import defaultdict

from plan.simulation.faults import require
from plan.simulation.memory import cells
from plan.simulation.residual import contribute
from plan.simulation.scene import ceil_to

from legato.model.graph import Epilogue
from legato.plan.abi import NONE


def gemv(me, task):
    blocks, tiles_each = me.scene.gemv_tiles(task, me.worker)
    if me.scene.splits_experts and not (blocks and tiles_each):
        for row in me.own_rows:
            for block in blocks:
                yield from contribute(me, task, row, block, 0)
        return
    if me.scene.wide:
        yield from me.await_counter(task)
    inputs, tiles = {}, defaultdict(list)
    for row in me.seats:
        inputs[row] = yield from read_input(me, task, row)
    if not blocks:
        return
    for block in blocks:
        for _ in range(tiles_each):
            tiles[block].append((yield from me.take_tile()))
    halves = yield from me.sync(inputs)
    for row in me.own_rows:
        x = hash((*(half[row] for half in halves), task.norm_weight, task.bias))
        for block in blocks:
            # Another row's experts meet zeros.
            used = (tile for tile in tiles[block] if tile[0] == NONE or tile[0] in me.worker.choices[row])
            yield from finish(me, task, row, block, hash((x, *used)))


def norm(me, task):
    yield from me.await_counter(task)
    for row in range(task.first, task.first + task.count):
        if row in me.seats:
            yield
            x = [
                me.mail[cell][1]
                for cell in me.mine(me.input_cells(task.source, row * task.columns, task.columns))
            ]
            yield from me.send(task, row, 0, task.columns + 16, hash((*x, task.norm_weight)), shared=True)


def read_input(me, task, row):
    scene, starts = me.scene, [row * task.columns]
    if scene.program.width > 16 and task.norm_weight != NONE:
        yield
        wanted = me.input_cells(task.source, row * (task.columns + 64), task.columns + 16)
        return tuple([me.mail[cell][1] for cell in me.mine(wanted)])
    if task.epilogue == Epilogue.EXPERT_RESIDUAL:
        slots = len(me.worker.choices[row]) if scene.splits_experts else scene.top_k
        starts = [(row * scene.top_k + slot) * scene.expert_pitch for slot in range(slots)]
    if not scene.wide or task.norm_weight != NONE:
        staged = len(starts) * ceil_to(task.columns, 1024) // 4
        require(staged <= scene.program.shared.staged_bytes, "no room to stage the input")
    wanted = [cell for at in starts for cell in me.mine(me.input_cells(task.source, at, task.columns))]
    if not scene.wide:
        return (yield from me.mail.receive(wanted, me.tag(task.source_tag)))
    yield
    return tuple([me.mail[cell][1] for cell in wanted])


def finish(me, task, row, block, y):
    scene, worker, start = me.scene, me.worker, row * task.pitch + 8 * block
    if task.epilogue == Epilogue.LOGITS:
        me.rank.record(("logits", me.step, row, block), y)
        worker.logits[row][block] = y
    elif task.epilogue == Epilogue.STORE:
        mixer, tag = scene.mixer, me.tag(task.target_tag)
        yield from me.post(task, cells(task.target, start, 8), tag, y)
        if me.has_ranks and mixer.qk_norm_whole and 8 * block < mixer.q_width + mixer.kv_width:
            yield from me.post_to_every_rank(task, cells(task.exchange, start, 8), tag, y)
    elif task.epilogue == Epilogue.FLOAT32:
        yield from me.post(task, cells(task.target, 2 * start, 2 * 8), me.tag(task.target_tag), y)
    elif task.epilogue == Epilogue.GATED:
        yield from me.send(task, row, 4 * block, 4, y)
    elif task.epilogue == Epilogue.EXPERT_GATED:
        expert, within = scene.expert_block(worker, block)
        if expert in worker.choices[row]:
            slot = worker.choices[row].index(expert)
            yield from me.send(task, row, slot * scene.expert_pitch + 4 * within, 4, y)
    else:
        yield from contribute(me, task, row, block, y)


def route(me, task):
    scene, worker, experts = me.scene, me.worker, me.scene.experts
    if scene.splits_experts:
        yield from me.take_tile()
        yield from me.sync()
    words = 2 * ceil_to(experts.count, 8)
    for row in me.own_rows:
        scores = yield from me.mail.receive(cells(task.source, row * words, words), me.tag(task.source_tag))
        dice = random.Random(task.state + me.step if scene.alike else hash(scores))
        top_k = sorted(dice.sample(range(experts.count), scene.top_k))
        holder = me.rank.index if scene.splits_experts else 0
        worker.choices[row] = [expert for expert in top_k if expert // experts.held == holder]
        if task.first == 0:
            me.rank.record(("route", me.step, task.state, row), hash(scores))
    if scene.wide:
        yield from me.sync()
    if me.index == 0:
        worker.experts = sorted({expert for row in me.seats for expert in worker.choices[row]})
        worker.routed_parity ^= 1
        worker.to_producer.ring()
    yield from me.sync()
