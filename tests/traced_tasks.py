"""Tasks for invented traces of one layer."""

from legato.oracle.trace.timeline import Task

_ORDER = [
    "QKV",
    "ATTEND",
    "OUT",
    "ROUTER",
    "ROUTE",
    "EXPERT_GATE_UP",
    "EXPERT_DOWN",
    "DOWN",
    "SUM_DOWN",
    "LISTEN",
]


def traced_task(label, layer=0, first=0, count=0):
    text = f"{label} of layer {layer}" + f" [{first}:{first + count}]" * bool(count)
    return Task(_ORDER.index(label), label, layer, text, first, count)
