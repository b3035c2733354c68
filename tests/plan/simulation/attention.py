"""ATTEND and MERGE."""

from plan.simulation.faults import require
from plan.simulation.memory import cells
from plan.simulation.state import WARPS

from legato.plan.abi import SLOT_BYTES


def attend(me, task):
    scene, mixer = me.scene, me.scene.mixer
    for query_tile, split, kv_head in scene.active_units(task, me.step):
        shared, outputs = scene.program.shared, 8 * 4 * mixer.group * (mixer.head_dim + 8)
        require(shared.slots * SLOT_BYTES + outputs <= shared.total_bytes, "no room for attention")
        rows = [row for row in query_tile if split in scene.splits_at_work(task, me.seats[row])]
        queries = range(kv_head * mixer.group, (kv_head + 1) * mixer.group)
        fresh = range(query_tile.start - me.seats[query_tile.start].earlier, query_tile.stop)
        new = [row for row in fresh if scene.split_at(me.seats[row].position) == split]
        heads = [(row, head) for row in rows for head in queries]
        heads += [(row, mixer.heads + at + kv_head) for row in new for at in (0, mixer.kv_heads)]
        staged = ()
        for row in fresh if mixer.qk_norm_whole else ():
            normed = [(row, head) for head in range(mixer.heads + mixer.kv_heads)]
            staged += yield from stage(me, task, normed, from_every_rank=me.has_ranks)
        staged += yield from stage(me, task, heads)
        y = hash((staged, task.norm_weight, (yield from me.take_tile())))
        for row in rows:
            for head in queries:
                yield from post_attention(me, task, row, head, split, hash((y, row, head, me.index)))
            if row in new and me.index == WARPS - 1:
                me.rank.record(entry := ("kv", me.step, task.state, row, kv_head), hash(staged))
                me.worker.visible.add(entry)
            yield from me.sync()


def stage(me, task, heads, from_every_rank=False):
    mixer = me.scene.mixer
    mailbox, receive = (
        (task.exchange, me.hear_every_rank) if from_every_rank else (task.source, me.mail.receive)
    )
    starts = (row * (mixer.q_width + 2 * mixer.kv_width) + head * mixer.head_dim for row, head in heads)
    wanted = [cell for start in starts for cell in cells(mailbox, start, mixer.head_dim)]
    return (yield from me.sync((yield from receive(me.mine(wanted), me.tag(task.source_tag)))))


def post_attention(me, task, row, head, split, symbol):
    scene, head_dim = me.scene, me.scene.mixer.head_dim
    if len(scene.splits_at_work(task, me.seats[row])) > 1:
        out = scene.partial(task.partials, row, head, split)
        return me.post(task, me.mine(out), me.tag(task.source_tag), symbol)
    return me.send(task, row, head * head_dim, head_dim, symbol, shared=True)


def merge(me, task):
    scene, mixer = me.scene, me.scene.mixer
    for item in range(task.first, task.first + task.count):
        row, head = divmod(item, mixer.heads)
        require(row >= 0, "no such row")
        if row in me.seats and len(splits := scene.splits_at_work(task, me.seats[row])) > 1:
            records = [scene.partial(task.source, row, head, split) for split in sorted(splits)]
            wanted = [cell for record in records for cell in (record[-1], *me.mine(record[:-1]))]
            y = hash((yield from me.mail.receive(wanted, me.tag(task.source_tag))))
            yield from me.send(task, row, head * mixer.head_dim, mixer.head_dim, y, shared=True)
