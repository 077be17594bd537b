"""Made-up inputs must fail on the host, since a device-side assert ruins the process."""

import pytest
import torch
from torch.nn import functional

from burnish._torch.checked_indices import CheckedIndices

# Each takes a table of 3 by 4, and indices into its axis of 4.
CALLS = {
    "embedding": lambda x, i: functional.embedding(i, x.T),
    "embedding_bag": lambda x, i: functional.embedding_bag(i[None], x.T),
    "index": lambda x, i: x[:, i],
    "index_after_mask": lambda x, i: x[torch.arange(3, device=x.device) > 0, i],
    "index_put": lambda x, i: x.T.clone().index_put_((i,), x[0, 0]),
    "index_select": lambda x, i: x.index_select(-1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "scatter": lambda x, i: x.clone().scatter_(1, i[None], 1.0),
    "take": lambda x, i: x[0].take(i),
    "loss": lambda x, i: functional.cross_entropy(x, functional.pad(i, (0, 1), value=-100)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_only_an_index_out_of_range_is_refused(call, device):
    table = torch.arange(12.0, device=device).view(3, 4)
    good, *bad = torch.tensor([[0, 3], [0, 4], [-5, 0]], device=device)
    wanted = call(table, good)
    with CheckedIndices():
        assert torch.equal(call(table, good), wanted)
        for indices in bad:
            with pytest.raises(IndexError, match="outside the range"):
                call(table, indices)


def test_branches_run():
    x = torch.ones(2)
    with CheckedIndices():
        assert torch.equal(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x.sin())
