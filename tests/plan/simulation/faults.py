"""How a run reports that its program went wrong."""


class MisbehavedError(Exception):
    pass


def require(condition, fault):
    if not condition:
        raise MisbehavedError(fault)
