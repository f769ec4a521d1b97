"""M-FAC's published step in plain PyTorch, written from its equations and given every advantage.

It reads the window twice, in float32, as F^-1 c = (c - G^T A^-1 G c) / damp, and factors A afresh.
"""

from collections.abc import Iterable

import torch


class PlainMFAC(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[torch.Tensor], m: int, k_init: float | None, damp: float = 1e-2
    ) -> None:
        super().__init__(params, {"lr": 1e-3})
        self.weights = self.param_groups[0]["params"]
        self.sizes = [weight.numel() for weight in self.weights]
        self.damp, self.steps, self.block = damp, 0, 4096
        length, new = sum(self.sizes), self.weights[0].float().new_zeros
        state = self.state[self.weights[0]]
        state["gram"] = new(m, m)
        if k_init is None:
            state["values"] = new(m, length)
        else:
            blocks = -(-length // self.block)
            self.kept = int(torch.tensor(self.block * k_init).ceil())
            state["error"], state["values"] = new(blocks * self.block), new(m, blocks * self.kept)
            # A full window, without taking m slow steps.
            offsets = torch.randint_like(state["values"], self.block, dtype=torch.int32)
            self.starts = torch.arange(blocks, device=offsets.device)[:, None] * self.block
            state["positions"] = offsets.add_(self.starts.repeat_interleave(self.kept))

    @torch.no_grad()
    def step(self) -> None:
        state = self.state[self.weights[0]]
        gram, values, positions = state["gram"], state["values"], state.get("positions")
        row, self.steps = self.steps % len(gram), self.steps + 1
        c = torch.cat([weight.grad.reshape(-1) for weight in self.weights]).float()
        if positions is None:
            values[row] = c
            dots = values @ c
        else:
            error = state["error"]
            error[: len(c)] += c
            top = error.view(-1, self.block).abs().topk(self.kept, sorted=False).indices
            positions[row] = chosen = (top + self.starts).flatten()
            values[row] = error[chosen]
            error[chosen] = 0
            c = torch.zeros_like(error).index_copy_(0, chosen, values[row])
            dots = c.index_select(0, positions.view(-1)).view_as(values).mul_(values).sum(1)
        gram[row] = gram[:, row] = dots
        damped = gram + len(gram) * self.damp * torch.eye(len(gram), device=gram.device)
        y = torch.cholesky_solve(dots[:, None], torch.linalg.cholesky_ex(damped).L)
        if positions is None:
            c.addmv_(values.T, y[:, 0], alpha=-1)
        else:
            c.index_add_(0, positions.view(-1), (values * -y).view(-1))
        for weight, part in zip(self.weights, c[: sum(self.sizes)].split(self.sizes), strict=True):
            weight.sub_(part.view(weight.shape), alpha=self.defaults["lr"] / self.damp)
