"""Real models' chat templates, read from the data files of trl, which is never imported."""

from importlib.metadata import distribution

_FOLDER = distribution("trl").locate_file("trl/chat_templates")


def real_template(name):
    return (_FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
