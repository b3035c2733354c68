"""The general proof, on hand-made actions that today's ops could not express."""

import pytest

from legato.errors import KernelError
from legato.plan.abi import Op, Task
from legato.plan.check.deadlock import schedule
from legato.plan.check.effects import Access, Action, Kind, Span, Sync
from legato.plan.check.mail import match_mail
from legato.plan.check.order import OrderProof
from legato.plan.check.regimes import Regimes
from legato.plan.check.table import Placed

REGIMES = Regimes([0], splits=2)
ALWAYS, LONG = REGIMES.always, REGIMES.guards[0].merged
DATA, REPLY = Kind("data"), Kind("reply")


def data(layer, regimes=ALWAYS):
    return Access(DATA, layer, 0, layer + 1, (Span(0, 8, regimes),))


def reply(start=0, stop=8, regimes=ALWAYS):
    return Access(REPLY, 0, 8, 1, (Span(start, stop, regimes),))


def act(wait=None, post=None, sync=Sync.BARRIER, regimes=ALWAYS):
    return regimes, sync, wait, (post,) if post else ()


def prove(*queues, vote_sets=2):
    """Ends each queue with a vote, unless `vote_sets` is 0."""
    actions = []
    for worker, queue in enumerate(queues):
        mine, everyones = (4 * worker, 4 * worker + 4), (0, 4 * len(queues))
        post, wait = (
            Access(Kind("votes", sets=vote_sets), 0, 16, 1, (Span(*w, ALWAYS),)) for w in (mine, everyones)
        )
        vote = [act(post=post), act(wait)] if vote_sets else []
        actions.append([Action(Placed(Task(Op.OUT), worker), *rest) for rest in queue + vote])
    values = match_mail(actions, REGIMES, mail_words=64, tags_per_step=2)
    OrderProof(actions, values, REGIMES).run(schedule(actions, values))


WRITER = [act(post=data(0)), act(reply(), data(1))]


@pytest.mark.parametrize("sync", [Sync.BARRIER, Sync.EACH_WARP])
def test_a_reply_frees_the_mailbox_only_if_it_speaks_for_every_warp(sync):
    prove(WRITER, [act(data(0), reply(), sync), act(data(1))])
    with pytest.raises(KernelError, match="SM 0 may overwrite `data` of layer 0"):
        prove(WRITER, [act(data(0), reply(), Sync.NONE), act(data(1))])


def test_half_of_a_post_speaks_for_every_warp_only_after_a_barrier():
    writer, other_half = [act(post=data(0)), act(reply(0, 4), data(1))], [act(reply(4, 8))]
    prove(writer, [act(data(0), reply()), act(data(1))], other_half)
    with pytest.raises(KernelError, match="may overwrite"):
        prove(writer, [act(data(0), reply(), Sync.EACH_WARP), act(data(1))], other_half)


def test_a_reply_that_long_contexts_skip_is_a_race_only_there():
    short = ALWAYS & ~LONG
    writer = [act(post=data(0)), act(reply(regimes=short), data(1))]
    with pytest.raises(KernelError, match=r"may overwrite .* at position 256"):
        prove(writer, [act(data(0), reply(regimes=short)), act(data(1))])


def test_a_skipped_action_is_no_barrier():
    reader = [
        act(data(0), sync=Sync.NONE),
        act(regimes=LONG),
        act(post=reply(), sync=Sync.NONE),
        act(data(1)),
    ]
    with pytest.raises(KernelError, match=r"may overwrite .* at position 0"):
        prove(WRITER, reader)


def test_waits_and_posts_must_match_in_every_regime():
    with pytest.raises(
        KernelError, match="waits for word 0 of `data` of layer 0 at position 0, which nobody"
    ):
        prove([act(post=data(0, LONG))], [act(data(0))])
    with pytest.raises(KernelError, match="nobody waits for word 0 of `data` of layer 0 at position 0"):
        prove([act(post=data(0))], [act(data(0, LONG))])


@pytest.mark.parametrize(("vote_sets", "victim"), [(0, "data"), (1, "votes")])
def test_steps_need_a_vote_in_two_sets_between_them(vote_sets, victim):
    queues = [act(post=data(0))], [act(data(0))]
    prove(*queues)
    with pytest.raises(KernelError, match=f"may go on to a step that overwrites `{victim}`"):
        prove(*queues, vote_sets=vote_sets)
