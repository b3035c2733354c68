"""The public attention ops in plain torch operators, for wherever the kernel cannot run."""

import itertools

import torch
from torch import Tensor

from legato.errors import InputError
from legato.ops.attention_kernel import Pages, Window
from legato.ops.fallback import refuse_capture, without_autocast
from legato.ops.kv_cache import read_pages
from legato.plan.abi import PAGE_POSITIONS

_MOST_SCORES = 1 << 26  # that exist at a time


def attend_plain(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: Window, lse: Tensor | None = None
) -> Tensor:
    """The outputs, worked out in float32. It fills `lse` too, if given one."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    outputs, k, v = q.new_empty(q.shape), k.float(), v.float()
    positions = torch.arange(keys - queries, keys, device=q.device)
    at_once = max(1, _MOST_SCORES // max(1, batch * heads * keys))
    for first in range(0, queries, at_once):
        rows = slice(first, first + at_once)
        grouped = torch.unflatten(q[:, rows].float(), 2, (kv_heads, heads // kv_heads))
        ahead = torch.arange(keys, device=q.device) - positions[rows, None]
        hidden = ((ahead < -window.left) & (window.left >= 0)) | (
            (ahead > window.right) & (window.right >= 0)
        )
        with without_autocast(q.device):
            scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k) * scale
            weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1).masked_fill_(hidden, 0)
            outputs[:, rows] = torch.einsum("bhgqk,bkhd->bqhgd", weights, v).flatten(2, 3)
        if lse is not None:
            lse[:, :, rows] = scores.logsumexp(-1).flatten(1, 2)
    return outputs


def attend_paged(q: Tensor, pages: Pages, scale: float, window: Window, lse: Tensor | None = None) -> Tensor:
    """It reads the lengths on the host, and so can check them."""
    refuse_capture("paged_attention", q.device)
    starts, counts = pages.query_starts.tolist(), pages.key_counts.tolist()
    if starts[0] != 0 or starts != sorted(starts) or starts[-1] > len(q):
        raise InputError(f"cu_seqlens_q must rise from 0 to at most the {len(q)} queries, not {starts}")
    outputs = q.new_zeros(q.shape)
    if lse is not None:
        lse.fill_(-torch.inf)
    for (start, stop), count, table in zip(itertools.pairwise(starts), counts, pages.table, strict=True):
        if not 0 <= count <= len(table) * PAGE_POSITIONS:
            raise InputError(f"seqlens_k has {count}, and a row of page_table has {len(table)} pages")
        positions = torch.arange(count, device=q.device)
        held = table.long()[positions // PAGE_POSITIONS]
        if ((held < 0) | (held >= len(pages.kv))).any():
            raise InputError(f"page_table names a page outside the {len(pages.kv)} of kv_pages")
        k, v = read_pages(pages.kv, held * PAGE_POSITIONS + positions % PAGE_POSITIONS)
        part = None if lse is None else lse[None, :, start:stop]
        outputs[start:stop] = attend_plain(q[None, start:stop], k[None], v[None], scale, window, part)[0]
    return outputs
